--
-- PostgreSQL database dump
--


-- Dumped from database version 15.18 (Debian 15.18-0+deb12u1)
-- Dumped by pg_dump version 15.18 (Debian 15.18-0+deb12u1)

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: airflow_refresh; Type: SCHEMA; Schema: -; Owner: -
--

CREATE SCHEMA airflow_refresh;


--
-- Name: log_change(); Type: FUNCTION; Schema: airflow_refresh; Owner: -
--

CREATE FUNCTION airflow_refresh.log_change() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET "DateStyle" TO 'iso'
    SET "IntervalStyle" TO 'postgres'
    SET extra_float_digits TO '3'
    AS $$
#variable_conflict use_variable
DECLARE
    root oid := coalesce(pg_partition_root(TG_RELID), TG_RELID);
    capture boolean;
BEGIN
    IF TG_OP <> 'TRUNCATE' THEN
        IF NOT EXISTS (SELECT FROM touched) THEN
            RETURN NULL;
        END IF;
    END IF;
    IF TG_OP <> 'INSERT' THEN
        INSERT INTO airflow_refresh.changes VALUES (root, 0, 1, 0);
        RETURN NULL;
    END IF;
    -- An older snapshot could miss a new consumer, so such writers always capture.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        capture := true;
    ELSE
        capture := EXISTS (
            SELECT FROM airflow_refresh.consumers
            WHERE relid = root AND (target_oid IS NULL OR EXISTS (SELECT FROM pg_class WHERE oid = target_oid)));
    END IF;
    INSERT INTO airflow_refresh.changes VALUES (root, 1, 0, (NOT capture)::int);
    IF capture THEN
        INSERT INTO airflow_refresh.captured
        SELECT root, pg_current_xact_id(),
            ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = TG_RELID AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
            array_agg(numbered.line)
        FROM (SELECT format('%s', ROW(touched.*)) AS line, row_number() OVER () / 200 AS batch FROM touched) AS numbered
        GROUP BY numbered.batch;
    END IF;
    RETURN NULL;
END $$;


--
-- Name: tidy(oid); Type: FUNCTION; Schema: airflow_refresh; Owner: -
--

CREATE FUNCTION airflow_refresh.tidy(root oid) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('airflow_refresh.tidy'), root::int) THEN
        RETURN;
    END IF;
    WITH folded AS (DELETE FROM airflow_refresh.changes WHERE relid = root RETURNING *)
    INSERT INTO airflow_refresh.changes SELECT relid, sum(inserts), sum(rewrites), sum(gaps) FROM folded GROUP BY relid;
    DELETE FROM airflow_refresh.consumers WHERE relid = root AND CASE
        WHEN target_oid IS NULL THEN since < now() - interval '7 days'
        ELSE NOT EXISTS (SELECT FROM pg_class WHERE oid = target_oid) END;
    DELETE FROM airflow_refresh.captured WHERE relid = root AND NOT EXISTS (
        SELECT FROM airflow_refresh.consumers
        WHERE relid = root AND (snapshot IS NULL OR NOT pg_visible_in_snapshot(captured.xid, snapshot)));
END $$;


--
-- Name: airflow_refresh_guard(); Type: FUNCTION; Schema: public; Owner: -
--

CREATE FUNCTION public.airflow_refresh_guard() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$BEGIN UPDATE "public"."_airflow_refresh" SET edited = true WHERE relation = TG_RELID AND NOT edited; RETURN NULL; END$$;


SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: captured; Type: TABLE; Schema: airflow_refresh; Owner: -
--

CREATE TABLE airflow_refresh.captured (
    relid oid NOT NULL,
    xid xid8 NOT NULL,
    columns name[],
    rows text[]
);


--
-- Name: changes; Type: TABLE; Schema: airflow_refresh; Owner: -
--

CREATE TABLE airflow_refresh.changes (
    relid oid NOT NULL,
    inserts bigint,
    rewrites bigint,
    gaps bigint
);


--
-- Name: consumers; Type: TABLE; Schema: airflow_refresh; Owner: -
--

CREATE TABLE airflow_refresh.consumers (
    relid oid NOT NULL,
    target text NOT NULL,
    target_oid oid,
    snapshot pg_snapshot,
    role name DEFAULT CURRENT_USER NOT NULL,
    since timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Name: tracked; Type: TABLE; Schema: airflow_refresh; Owner: -
--

CREATE TABLE airflow_refresh.tracked (
    relid oid NOT NULL,
    member oid NOT NULL,
    seal text NOT NULL
);


--
-- Name: TABLE tracked; Type: COMMENT; Schema: airflow_refresh; Owner: -
--

COMMENT ON TABLE airflow_refresh.tracked IS 'format 1';


--
-- Name: _airflow_refresh; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public._airflow_refresh (
    target name NOT NULL,
    relation regclass NOT NULL,
    checkpoint text NOT NULL,
    edited boolean NOT NULL
);


--
-- Name: _airflow_refresh_state_aa82eb35a842; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public._airflow_refresh_state_aa82eb35a842 (
    _sum_0 bigint,
    _count_1 bigint
);


--
-- Name: s; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.s (
    id integer
);


--
-- Name: t; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.t (
    id integer
);


--
-- Name: v; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.v (
    mean numeric
);


--
-- Data for Name: captured; Type: TABLE DATA; Schema: airflow_refresh; Owner: -
--

INSERT INTO airflow_refresh.captured VALUES (16386, '735', '{id}', '{(3)}');


--
-- Data for Name: changes; Type: TABLE DATA; Schema: airflow_refresh; Owner: -
--

INSERT INTO airflow_refresh.changes VALUES (16386, 0, 0, 727);
INSERT INTO airflow_refresh.changes VALUES (16386, 1, 0, 0);


--
-- Data for Name: consumers; Type: TABLE DATA; Schema: airflow_refresh; Owner: -
--

INSERT INTO airflow_refresh.consumers VALUES (16386, '"public"."v"', 16445, '730:730:', 'shop', '2026-12-25 13:19:04.859505+00');
INSERT INTO airflow_refresh.consumers VALUES (16386, '"public"."s"', 16454, '733:733:', 'shop', '2026-12-25 13:19:04.971448+00');


--
-- Data for Name: tracked; Type: TABLE DATA; Schema: airflow_refresh; Owner: -
--

INSERT INTO airflow_refresh.tracked VALUES (16386, 16386, '727,727,727,727/');


--
-- Data for Name: _airflow_refresh; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public._airflow_refresh VALUES ('v', 'public.v', '{"kind":"materialized_view","fingerprint":"d4ff628fca180ee2","versions":{"t":"{\"members\":[16386],\"layout\":\"92167b64b1058ff3\",\"inserts\":0,\"rewrites\":0,\"gaps\":727,\"snapshot\":\"730:730:\",\"columns\":{\"id\":1}}"},"life_id":"c7e376d5309f4af5b34eee79b51b7fae","data_id":"0769183614034f5eba2bd8eec7461722","rows":1,"rows_ever_written":1,"at":1798204744.927583,"result":"recomputed","violations":{},"format":1}', false);
INSERT INTO public._airflow_refresh VALUES ('s', 'public.s', '{"kind":"streaming_table","fingerprint":"c5cb14df737a090f","versions":{"t":"{\"members\":[16386],\"layout\":\"92167b64b1058ff3\",\"inserts\":0,\"rewrites\":0,\"gaps\":727,\"snapshot\":\"733:733:\",\"columns\":{\"id\":1}}"},"life_id":"31c70fa98a1f4b61bae8ad6aa2c44c7a","data_id":"4f0f71df12d841f8ab8af2788ab8f08a","rows":2,"rows_ever_written":2,"at":1798204745.002744,"result":"appended","violations":{},"format":1}', false);


--
-- Data for Name: _airflow_refresh_state_aa82eb35a842; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public._airflow_refresh_state_aa82eb35a842 VALUES (3, 2);


--
-- Data for Name: s; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.s VALUES (1);
INSERT INTO public.s VALUES (2);


--
-- Data for Name: t; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.t VALUES (1);
INSERT INTO public.t VALUES (2);
INSERT INTO public.t VALUES (3);


--
-- Data for Name: v; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.v VALUES (1.5000000000000000);


--
-- Name: consumers consumers_pkey; Type: CONSTRAINT; Schema: airflow_refresh; Owner: -
--

ALTER TABLE ONLY airflow_refresh.consumers
    ADD CONSTRAINT consumers_pkey PRIMARY KEY (relid, target);


--
-- Name: tracked tracked_pkey; Type: CONSTRAINT; Schema: airflow_refresh; Owner: -
--

ALTER TABLE ONLY airflow_refresh.tracked
    ADD CONSTRAINT tracked_pkey PRIMARY KEY (relid, member);


--
-- Name: _airflow_refresh _airflow_refresh_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public._airflow_refresh
    ADD CONSTRAINT _airflow_refresh_pkey PRIMARY KEY (target);


--
-- Name: captured_relid_xid_idx; Type: INDEX; Schema: airflow_refresh; Owner: -
--

CREATE INDEX captured_relid_xid_idx ON airflow_refresh.captured USING btree (relid, xid);


--
-- Name: changes_relid_idx; Type: INDEX; Schema: airflow_refresh; Owner: -
--

CREATE INDEX changes_relid_idx ON airflow_refresh.changes USING btree (relid);


--
-- Name: s airflow_refresh_guard; Type: TRIGGER; Schema: public; Owner: -
--

CREATE TRIGGER airflow_refresh_guard AFTER INSERT OR DELETE OR UPDATE OR TRUNCATE ON public.s FOR EACH STATEMENT EXECUTE FUNCTION public.airflow_refresh_guard();


--
-- Name: v airflow_refresh_guard; Type: TRIGGER; Schema: public; Owner: -
--

CREATE TRIGGER airflow_refresh_guard AFTER INSERT OR DELETE OR UPDATE OR TRUNCATE ON public.v FOR EACH STATEMENT EXECUTE FUNCTION public.airflow_refresh_guard();


--
-- Name: t airflow_refresh_log_delete; Type: TRIGGER; Schema: public; Owner: -
--

CREATE TRIGGER airflow_refresh_log_delete AFTER DELETE ON public.t REFERENCING OLD TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION airflow_refresh.log_change();

ALTER TABLE public.t ENABLE ALWAYS TRIGGER airflow_refresh_log_delete;


--
-- Name: t airflow_refresh_log_insert; Type: TRIGGER; Schema: public; Owner: -
--

CREATE TRIGGER airflow_refresh_log_insert AFTER INSERT ON public.t REFERENCING NEW TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION airflow_refresh.log_change();

ALTER TABLE public.t ENABLE ALWAYS TRIGGER airflow_refresh_log_insert;


--
-- Name: t airflow_refresh_log_truncate; Type: TRIGGER; Schema: public; Owner: -
--

CREATE TRIGGER airflow_refresh_log_truncate AFTER TRUNCATE ON public.t FOR EACH STATEMENT EXECUTE FUNCTION airflow_refresh.log_change();

ALTER TABLE public.t ENABLE ALWAYS TRIGGER airflow_refresh_log_truncate;


--
-- Name: t airflow_refresh_log_update; Type: TRIGGER; Schema: public; Owner: -
--

CREATE TRIGGER airflow_refresh_log_update AFTER UPDATE ON public.t REFERENCING NEW TABLE AS touched FOR EACH STATEMENT EXECUTE FUNCTION airflow_refresh.log_change();

ALTER TABLE public.t ENABLE ALWAYS TRIGGER airflow_refresh_log_update;


--
-- Name: captured; Type: ROW SECURITY; Schema: airflow_refresh; Owner: -
--

ALTER TABLE airflow_refresh.captured ENABLE ROW LEVEL SECURITY;

--
-- Name: consumers; Type: ROW SECURITY; Schema: airflow_refresh; Owner: -
--

ALTER TABLE airflow_refresh.consumers ENABLE ROW LEVEL SECURITY;

--
-- Name: consumers own; Type: POLICY; Schema: airflow_refresh; Owner: -
--

CREATE POLICY own ON airflow_refresh.consumers USING ((pg_has_role(role, 'USAGE'::text) AND has_table_privilege(relid, 'SELECT'::text)));


--
-- Name: captured readers; Type: POLICY; Schema: airflow_refresh; Owner: -
--

CREATE POLICY readers ON airflow_refresh.captured USING ((has_table_privilege(relid, 'SELECT'::text) AND (NOT row_security_active(relid))));


--
-- Name: SCHEMA airflow_refresh; Type: ACL; Schema: -; Owner: -
--

GRANT USAGE ON SCHEMA airflow_refresh TO PUBLIC;


--
-- Name: FUNCTION log_change(); Type: ACL; Schema: airflow_refresh; Owner: -
--

REVOKE ALL ON FUNCTION airflow_refresh.log_change() FROM PUBLIC;


--
-- Name: TABLE captured; Type: ACL; Schema: airflow_refresh; Owner: -
--

GRANT SELECT ON TABLE airflow_refresh.captured TO PUBLIC;


--
-- Name: TABLE changes; Type: ACL; Schema: airflow_refresh; Owner: -
--

GRANT SELECT ON TABLE airflow_refresh.changes TO PUBLIC;


--
-- Name: TABLE consumers; Type: ACL; Schema: airflow_refresh; Owner: -
--

GRANT SELECT,INSERT,DELETE,UPDATE ON TABLE airflow_refresh.consumers TO PUBLIC;


--
-- Name: TABLE tracked; Type: ACL; Schema: airflow_refresh; Owner: -
--

GRANT SELECT ON TABLE airflow_refresh.tracked TO PUBLIC;


--
-- PostgreSQL database dump complete
--


