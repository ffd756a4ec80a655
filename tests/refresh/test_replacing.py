"""REPLACE USING and REPLACE WHERE. ``SEEDS="0 100"`` runs more of the random deliveries."""

import os
import random
import shutil
import time
from contextlib import nullcontext
from datetime import datetime, timedelta, timezone

import pytest

from airflow_refresh_provider.errors import (
    BrokenExpectation,
    InvalidValue,
    LossNotAllowed,
    QueryError,
    Redefined,
    SourceError,
)
from tests.support.definitions import pipeline_of, project_of

SEEDS = range(*map(int, os.environ.get("SEEDS", "0 1").split()))
DELIVERY = {"day": int, "shop": str, "n": int, "amount": int}


def using(header="", query="SELECT * FROM STREAM(raw)", keys="day"):
    return f"CREATE STREAMING TABLE t {header} FLOW REPLACE USING ({keys}) SEQUENCE BY n BY NAME {query};"


def where(condition="day >= 2", header="", query="SELECT day, amount FROM raw"):
    return f"CREATE STREAMING TABLE t {header} FLOW REPLACE WHERE {condition} BY NAME {query};"


def once(query, clause="", name="old"):
    return f"CREATE FLOW {name} AS INSERT ONCE INTO t BY NAME {clause} {query};"


@pytest.fixture
def home(home):
    home.create("raw", DELIVERY)
    return home


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("keys", ["day", "day, shop"])
def test_any_order_and_batching_of_sets_gives_the_same_table(home, seed, keys):
    draw, arrived = random.Random(seed), []
    values = ([1, 2, 3, None], ["a", "A", None], [1, 2, 9, 10], [0, 5])
    for _ in range(5):
        arrived += (batch := [tuple(map(draw.choice, values)) for _ in range(draw.randint(1, 8))])
        home.add("raw", *batch)
        outcome = home.refresh(using(keys=keys))
        size = len(keys.split())
        winners = [row for row in arrived if row[2] == max(it[2] for it in arrived if it[:size] == row[:size])]
        assert home.rows("t") == sorted(winners, key=repr)
        assert outcome.checkpoint.rows == len(winners)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_rows_that_match_follow_the_query_and_the_others_stay(home, seed):
    draw, expected = random.Random(seed), []
    for first_day in sorted(draw.choices(range(4), k=5)):
        home.delete("raw", f"day = {draw.randrange(5)}")
        home.add("raw", *((draw.randrange(5), "a", 0, draw.choice([1, None])) for _ in range(draw.randint(1, 5))))
        outcome = home.refresh(where(f"day >= {first_day}"))
        matching = [(day, amount) for day, _, _, amount in home.rows("raw") if day >= first_day]
        expected = [row for row in expected if row[0] < first_day] + matching
        assert home.rows("t") == sorted(expected, key=repr)
        assert outcome.checkpoint.rows == len(expected)


def test_only_the_difference_is_written_and_a_late_set_wakes_nothing(home):
    home.add("raw", (1, "a", 2, 5), (1, "b", 2, 5), (2, "a", 1, 7))
    home.refresh(using())
    home.add("raw", (1, "a", 3, 6))
    replaced = home.refresh(using())
    assert (replaced.rows_inserted, replaced.rows_deleted) == (1, 2)
    home.add("raw", (1, "b", 1, 9))
    late = home.refresh(using())
    assert (late.result, late.checkpoint.data_id) == ("no_change", replaced.checkpoint.data_id)


def test_an_equal_result_in_the_window_wakes_nothing(home):
    home.add("raw", (1, "a", 1, 5), (2, "a", 1, 6), (3, "a", 1, 7))
    first = home.refresh(where())
    assert home.refresh(where()).method == "none"
    home.delete("raw", "day <= 2")
    home.add("raw", (2, "b", 2, 6))
    again = home.refresh(where())
    assert (again.method, again.checkpoint.data_id) == ("incremental", first.checkpoint.data_id)
    home.update("raw", "amount", "8", "day = 3")
    changed = home.refresh(where())
    assert (changed.rows_inserted, changed.rows_deleted, home.rows("t")) == (1, 1, [(2, 6), (3, 8)])


def test_a_dropped_row_replaces_nothing(home):
    sql = using("(CONSTRAINT positive EXPECT (amount > 0) ON VIOLATION DROP ROW)")
    home.add("raw", (1, "a", 1, 5))
    home.refresh(sql)
    home.add("raw", (1, "a", 2, -1))
    assert (home.refresh(sql).violations, home.rows("t")) == ({"positive": 1}, [(1, "a", 1, 5)])


def test_expectations_judge_only_the_rows_that_match_and_the_whole_table_as_it_would_be(home):
    rules = "CONSTRAINT a EXPECT (amount > 0) ON VIOLATION FAIL UPDATE, CONSTRAINT b EXPECT (sum(amount) < 10) ON VIOLATION FAIL UPDATE"
    home.add("raw", (1, "a", 1, -1), (2, "a", 1, 6))
    home.refresh(sql := where(header=f"({rules})"))
    home.update("raw", "amount", "9", "day = 2")
    home.refresh(sql)
    home.add("raw", (3, "a", 1, 1))
    with pytest.raises(BrokenExpectation, match="'b'"):
        home.refresh(sql)
    assert home.rows("t") == [(2, 9)]


def test_a_row_with_no_sequence_stops_the_refresh(home):
    home.add("raw", (1, "a", None, 5))
    with pytest.raises(SourceError, match="NULL in 'n'"):
        home.refresh(using())
    with pytest.raises(InvalidValue, match=r"'days', which the flow .* Did you mean"):
        home.refresh(using(keys="days"))


def test_a_sequence_of_text_sorts_by_its_meaning(home):
    sql = using(query="SELECT day, shop AS n FROM STREAM(raw)")
    for text in ("9", "10", "8"):
        home.add("raw", (1, text, 0, 0))
        home.refresh(sql)
    assert home.rows("t") == [(1, "10")]
    home.add("raw", (1, "12/31/2026", 0, 0))
    with pytest.raises(SourceError, match="wouldn't sort"):
        home.refresh(sql)


def test_new_and_wider_columns_leave_older_rows_as_they_are(home):
    home.add("raw", (1, "a", 1, 5), (2, "a", 1, 6))
    home.refresh(where("day >= 1", "(day INT, amount INT)"))
    home.update("raw", "amount", str(2**40), "day = 2")
    home.refresh(where("day >= 2", "(day INT, amount BIGINT, shop VARCHAR(9))", "SELECT shop, day, amount FROM raw"))
    assert home.rows("t") == [(1, 5, None), (2, 2**40, "a")]
    home.refresh(where("day >= 2", query="SELECT day FROM raw"))
    assert home.rows("t") == [(1, 5, None), (2, None, None)]


def test_rows_are_not_replaced_by_a_column_that_the_stored_ones_lack(home):
    home.add("raw", (2, "a", 1, 5))
    home.refresh(where())
    renamed = "SELECT day AS d, n, amount FROM "
    for sql in (where("d >= 2", query=renamed + "raw"), using(query=renamed + "STREAM(raw)", keys="d")):
        with pytest.raises(Redefined, match="'d', which its stored rows don't have"):
            home.refresh(sql)
    home.refresh(where(query="SELECT day, amount, day AS d FROM raw"))
    home.refresh(where("d >= 2", query="SELECT day AS d, amount FROM raw"))
    assert home.rows("t") == [(None, 5, 2)]


def test_a_table_that_appended_goes_on_by_replacing(home):
    home.add("raw", (1, "a", 1, 5), (1, "a", 2, 6), (2, "a", 1, 7))
    home.refresh("CREATE STREAMING TABLE t AS SELECT * FROM STREAM(raw)")
    home.add("raw", (1, "a", 3, 8))
    home.refresh(using())
    assert home.rows("t") == [(1, "a", 3, 8), (2, "a", 1, 7)]
    home.delete("raw", "day = 1")
    home.update("raw", "amount", "0", "day = 2")
    home.refresh(where(query="SELECT * FROM raw"))
    assert home.rows("t") == [(1, "a", 3, 8), (2, "a", 1, 0)]


def test_a_backfill_without_a_sequence_gives_way_to_any_delivery(home):
    home.create("archive", {"day": int, "amount": int})
    home.add("archive", (1, 1), (2, 2))
    home.add("raw", (2, "a", 1, 5))
    home.refresh(sql := using(query="SELECT day, amount, n FROM STREAM(raw)") + once("SELECT * FROM archive"))
    assert home.rows("t") == [(1, 1, None), (2, 5, 1)]
    home.add("raw", (1, "a", 1, 6))
    home.refresh(sql)
    assert home.rows("t") == [(1, 6, 1), (2, 5, 1)]


def test_a_backfill_loads_older_rows_once_and_another_corrects_them(home):
    home.create("archive", {"day": int, "amount": int})
    home.add("archive", (0, 1), (2, 1))
    home.add("raw", (1, "a", 1, 5), (2, "a", 1, 6))
    home.refresh(sql := where() + once("SELECT * FROM archive"))
    assert home.rows("t") == [(0, 1), (2, 6)]
    home.drop("archive")
    home.add("raw", (0, "a", 1, 4), (3, "a", 1, 7))
    home.refresh(sql)
    assert home.rows("t") == [(0, 1), (2, 6), (3, 7)]
    home.refresh(sql := sql + once("SELECT day, amount FROM raw", "REPLACE WHERE day < 2", "mend"))
    assert home.rows("t") == [(0, 4), (1, 5), (2, 6), (3, 7)]
    assert home.refresh(sql).method == "none"
    with pytest.raises(SourceError, match="may bring again"):
        home.refresh(sql + once("SELECT day, amount FROM raw", name="again"))


def test_a_daily_sum_outlives_its_raw_rows_and_a_full_refresh_needs_the_user_s_word(home):
    day = "current_date + CAST(day AS INT)"
    totals = f"SELECT {day} AS d, sum(amount) AS total FROM raw GROUP BY 1"
    home.add("raw", (-9, "a", 1, 5), (-1, "a", 1, 6))
    home.refresh(sql := where("d >= current_date - 7", query=totals) + once(totals))
    home.delete("raw", "day < -7")
    home.add("raw", (-1, "a", 1, 1))
    outcome = home.refresh(sql)
    assert [total for _, total in home.rows("t")] in ([5, 7], [7, 5])
    assert outcome.expiry.period == 86_400
    with pytest.raises(LossNotAllowed, match="no longer matches"):
        home.refresh(sql, full=True)
    home.refresh(sql, full=True, allow_loss=True)
    assert [total for _, total in home.rows("t")] == [7]


def test_an_edit_by_hand_lasts_only_outside_the_condition(home):
    home.add("raw", (1, "a", 1, 5), (2, "a", 1, 6))
    home.refresh(where("day >= 1"))
    home.refresh(where())
    home.update("t", "amount", "0", "true")
    assert home.refresh(where()).checkpoint.rows == 2
    assert home.rows("t") == [(1, 0), (2, 6)]


def test_a_user_s_column_stays_and_a_policy_that_hides_rows_is_refused(pg):
    pg.sql("CREATE TABLE raw AS SELECT day, 1 AS amount FROM generate_series(2, 3) AS day")
    pg.refresh(where())
    pg.sql("ALTER TABLE t ADD note text, ADD UNIQUE (day); UPDATE t SET note = 'mine'")
    pg.sql("UPDATE raw SET amount = 2 WHERE day = 3")
    pg.refresh(where())
    assert pg.rows("t") == [(2, 1, "mine"), (3, 2, "mine")]
    pg.sql("ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (day = 2)")
    pg.sql("UPDATE raw SET amount = 3")
    with pytest.raises(QueryError, match="may hide rows"):
        pg.refresh(where())


def test_a_day_s_files_that_are_overwritten_replace_that_day(lake, tmp_path):
    def deliver(days_ago, name, text):
        day = datetime.now(timezone.utc).date() - timedelta(days=days_ago)
        (folder := tmp_path / f"in/day={day}").mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"amount\n{text}\n")
        return folder / name

    sql = where("day >= current_date() - 7", query=f"SELECT * FROM read_files('{tmp_path}/in', format => 'csv')")
    deliver(30, "a.csv", 1), deliver(2, "a.csv", 2), deliver(1, "a.csv", 3)
    second = deliver(1, "b.csv", 4)
    lake.refresh(sql)
    deliver(1, "a.csv", "30\n31"), second.unlink()
    lake.refresh(sql)
    assert lake.column("t", "amount") == [2, 30, 31]


@pytest.mark.parametrize(
    ("query", "header", "skips"),
    [
        ("SELECT * FROM {}", "(amount INT, day INT)", True),
        ("SELECT CAST(f.day AS INT) AS day, sum(amount) AS amount FROM {} AS f GROUP BY 1", "", True),
        ("SELECT CAST(substr(_metadata.file_name, 1, 2) AS INT) AS day, amount FROM {}", "", True),
        ("SELECT CAST(day AS INT) AS day, sum(amount) OVER (ORDER BY amount) AS amount FROM {}", "", False),
        ("SELECT max(CAST(day AS INT)) AS day, sum(amount) AS amount FROM {}", "", False),
        ("SELECT CAST(day AS INT) + amount AS day, amount FROM {}", "", False),
    ],
)
def test_files_are_left_unread_only_where_their_paths_rule_them_out(lake, tmp_path, query, header, skips):
    def deliver(day, text):
        (folder := tmp_path / f"in/day={day}").mkdir(parents=True, exist_ok=True)
        (folder / f"{day:02}.csv").write_text(f"amount\n{text}\n")

    query = query.format(f"read_files('{tmp_path}/in', format => 'csv', mode => 'FAILFAST')")
    sql = where("day >= 10 AND amount > 0", header, query)
    deliver(9, 1), deliver(10, 2)
    lake.refresh(sql)
    deliver(9, 3), deliver(10, 4), deliver(11, 5)
    lake.refresh(sql)
    lake.refresh(sql.replace("TABLE t", "TABLE at_once"))
    assert lake.rows("t") == lake.rows("at_once") != []
    deliver(9, "1,broken")
    with nullcontext() if skips else pytest.raises(SourceError):
        lake.refresh(sql)


def test_a_file_s_own_value_counts_before_its_folder_s(lake, tmp_path):
    sql = where(header="(day INT, amount INT)", query=f"SELECT * FROM read_files('{tmp_path}/in', format => 'csv')")
    for day, text in [(1, "amount\n1"), (2, "amount,day\n2,2"), (0, "amount,day\n3,5")]:
        (folder := tmp_path / f"in/day={day}").mkdir(parents=True)
        (folder / "a.csv").write_text(text)
        lake.refresh(sql)
    assert lake.rows("t") == [(2, 2), (5, 3)]


def deliver_to(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    time.sleep(0.01)


def test_a_column_of_text_is_still_read_as_text_once_it_has_only_numbers(lake, tmp_path):
    for rows in ("2,1.50\n2,none", "2,1.50"):
        deliver_to(tmp_path / "in/a.csv", f"day,price\n{rows}")
        lake.refresh(where(query=f"SELECT * FROM read_files('{tmp_path}/in', format => 'csv')"))
    assert lake.rows("t") == [(2, "1.50")]


def test_a_file_outside_the_folders_may_have_the_column_itself(lake, tmp_path):
    sql = where(header="(day INT, amount INT)", query=f"SELECT * FROM read_files('{tmp_path}/in', format => 'csv')")
    for path, text in [("day=2/a.csv", "amount\n1"), ("late.csv", "amount,day\n2,3")]:
        deliver_to(tmp_path / "in" / path, text)
        lake.refresh(sql)
    assert lake.rows("t") == [(2, 1), (3, 2)]


@pytest.mark.parametrize(
    ("sequence", "path", "header"),
    [
        ("CAST(sent AS INT)", "sent={}/{}.csv", ""),
        ("CAST(sent AS INT)", "sent={}/{}.csv", "TBLPROPERTIES ('refresh.repeated_files' = 'same')"),
        ("substr(_metadata.file_name, 1, 1)", "{}-{}.csv", ""),
    ],
)
def test_a_later_delivery_is_read_whole_although_it_repeats_a_purged_one(lake, tmp_path, sequence, path, header):
    sql = using(header, f"SELECT *, {sequence} AS n FROM STREAM read_files('{tmp_path}/in', format => 'csv')")
    for sent, second in [(1, "1,2\n"), (2, "1,2\n1,3\n")]:
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        for name, rows in [("a", "1,1\n"), ("b", second)]:
            deliver_to(tmp_path / "in" / path.format(sent, name), f"day,amount\n{rows}")
        lake.refresh(sql)
    assert lake.column("t", "amount") == [1, 2, 3]


def test_a_file_that_grew_and_was_renamed_keeps_its_first_rows(lake, tmp_path):
    files = f"read_files('{tmp_path}/in', format => 'csv')"
    sql = using(query=f"SELECT *, _metadata.file_modification_time AS n FROM STREAM {files}")
    deliver_to(first := tmp_path / "in/a.csv", "day,amount\n1,1\n")
    lake.refresh(sql)
    first.unlink(), deliver_to(tmp_path / "in/a_fixed.csv", "day,amount\n1,1\n1,2\n")
    lake.refresh(sql)
    assert lake.column("t", "amount") == [1, 2]


@pytest.mark.parametrize(("answer", "sequences"), [("same", {None, 1}), ("new", {1})])
def test_files_that_a_condition_replaced_are_streamed_on_the_user_s_word(lake, tmp_path, answer, sequences):
    files = f"read_files('{tmp_path}/in', format => 'csv')"
    deliver_to(tmp_path / "in/a.csv", "day,amount\n2,1\n")
    lake.refresh(where(query=f"SELECT * FROM {files}"))
    query = f"SELECT *, 1 AS n FROM STREAM {files}"
    with pytest.raises(SourceError, match="may bring the same rows again"):
        lake.refresh(using(query=query))
    lake.refresh(using(f"TBLPROPERTIES ('refresh.moved_source' = '{answer}')", query))
    deliver_to(tmp_path / "in/b.csv", "day,amount\n3,2\n")
    lake.refresh(using(query=query))
    assert (lake.column("t", "amount"), {n for *_, n in lake.rows("t")}) == ([1, 2], sequences)


@pytest.mark.parametrize("option", ["", ", allowOverwrites => true"])
@pytest.mark.parametrize("by_time", [True, False])
def test_a_file_that_has_grown_keeps_its_first_rows(lake, tmp_path, option, by_time):
    (file := tmp_path / "in" / "a.csv").parent.mkdir()
    stamp = "_metadata.file_modification_time AS n" if by_time else "_metadata.file_modification_time AS at, 1 AS n"
    files = f"read_files('{file.parent}', format => 'csv'{option})"
    sql = using(query=f"SELECT amount, _metadata.file_path AS path, {stamp} FROM STREAM {files}", keys="path")
    for text in ("amount\n1\n", "amount\n1\n2\n"):
        time.sleep(0.01)
        file.write_text(text)
        lake.refresh(sql)
    assert lake.column("t", "amount") == [1, 2]


@pytest.mark.parametrize(
    "condition",
    ["a IS DISTINCT FROM 1", "a IN (SELECT 1)", "f(a) > (1)", "a = 'BY NAME'", "a > now() - INTERVAL 1 DAY"],
)
@pytest.mark.parametrize("query", ["SELECT * FROM raw", "(SELECT * FROM raw)", "WITH r AS (SELECT 1) SELECT * FROM r"])
def test_the_condition_ends_where_the_query_begins(condition, query):
    flow = f"CREATE STREAMING TABLE t; CREATE FLOW f AS INSERT INTO t BY NAME REPLACE WHERE {condition} {query}"
    assert pipeline_of(flow).main_flow.where.condition == condition


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        (where(query="SELECT * FROM STREAM(raw)"), "no STREAM"),
        (where("day > (SELECT min(day) FROM raw)"), "no table"),
        (where("rand() < 0.5"), "by chance"),
        (where() + "CREATE FLOW f AS INSERT INTO t BY NAME SELECT * FROM STREAM(raw)", "would replace the rows"),
        (where() + "CREATE FLOW f AS INSERT INTO t BY NAME REPLACE WHERE a SELECT * FROM raw", "both have"),
        ("CREATE STREAMING TABLE t;" + once("SELECT 1 AS a", "REPLACE WHERE a = 1"), "only flows that run ONCE"),
        (using(keys="day, N"), "as a key too"),
        (using().replace("BY n", "BY n + 1"), "takes one column"),
        (using(query="SELECT day, max(n) AS n FROM STREAM(raw) GROUP BY day"), "GROUP BY"),
        (using() + once("SELECT 1", "REPLACE USING (shop) SEQUENCE BY n"), "Make them agree"),
    ],
)
def test_definitions_that_are_refused(sql, cause):
    assert cause in project_of(sql).errors[0].message
