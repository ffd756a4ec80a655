import { lineageChart, runsChart } from "./charts.js";
import { airflowLink, badge, count, html, muted, pipelineHref, table, tone, when } from "./dom.js";

const POLL_MS = 3000;
const PAGE_SIZE = 100;
const RANGES = { "48 hours": 48, "6 hours": 6, "1 hour": 1, "10 minutes": 1 / 6 };
const main = document.querySelector("main");
const problem = document.querySelector("#problem");

async function api(path, method = "GET") {
  const response = await fetch(`api/${path}`, { method, headers: { "X-Requested-With": "refresh" } });
  if (response.ok) return response.json();
  if (response.status === 401) throw new Error("Your login has expired. Reload the page.");
  const body = await response.json().catch(() => ({}));
  throw new Error(body.detail ?? `Airflow answered ${response.status}.`);
}

/** Redraws only on a difference, so that polling keeps focus, selection and scrolling. */
function draw(container, ...children) {
  const next = html("div", {}, ...children);
  if (next.innerHTML !== container.innerHTML) container.replaceChildren(...next.childNodes);
}

const card = (title, body, extra) => html("section", {}, html("header", {}, html("h2", {}, title), extra), body);
const figure = (label, value, note) => html("div", { class: "figure" }, muted(label), html("strong", {}, value), note && muted(note));

function listView() {
  let pipelines = [];
  let limit = PAGE_SIZE;
  const [counts, saved, results] = [html("div", { class: "figures" }), html("div", { class: "figures" }), html("div")];
  const search = html("input", { type: "search", placeholder: "Search names, sources and states", "aria-label": "Search", oninput: show });
  main.replaceChildren(html("h1", {}, "Refresh"), html("div", { class: "figures" }, counts, saved), card("Pipelines", results, search));

  function show() {
    const words = search.value.toLowerCase().split(/\s+/);
    const matches = pipelines.filter((pipeline) => words.every((word) => pipeline.searchable.includes(word)));
    const rows = matches.slice(0, limit).map((pipeline) => [
      html("div", {}, html("a", { href: pipelineHref(pipeline.name) }, pipeline.name), html("br"), muted(`${pipeline.kind} · ${pipeline.schedule}`)),
      when(pipeline.last_refreshed),
      badge(pipeline.last_outcome),
      html("div", {}, badge(pipeline.state), " ", pipeline.why),
    ]);
    const more = () => ((limit += PAGE_SIZE), show());
    draw(
      results,
      rows.length ? table(["Name", "Refreshed", "Last outcome", "Now"], rows) : muted(pipelines.length ? "Nothing matches." : "No pipelines yet."),
      matches.length > limit && html("button", { onclick: more }, `Show more (${count(matches.length - limit)} left)`),
    );
  }

  api("savings").then(
    (savings) =>
      draw(
        saved,
        figure("No-change runs", count(savings.no_change_runs), `measured, last ${savings.days} days`),
        figure("Rows spared", count(savings.rows_spared), `measured, last ${savings.days} days`),
        figure("Runs avoided", count(savings.estimated_runs_avoided), `an estimate, against ${savings.estimated_against}`),
      ),
    (error) => draw(saved, muted(error.message)),
  );

  return async () => {
    const needsCare = (pipeline) => [pipeline.state, pipeline.last_outcome].some((word) => tone(word) === "bad");
    pipelines = (await api("pipelines"))
      .map((pipeline) => ({ ...pipeline, searchable: Object.values(pipeline).join(" ").toLowerCase() }))
      .sort((a, b) => needsCare(b) - needsCare(a));
    draw(counts, figure("Pipelines", count(pipelines.length)), figure("Need attention", count(pipelines.filter(needsCare).length)));
    show();
  };
}

function pipelineView(name) {
  const path = `pipelines/${encodeURIComponent(name)}`;
  const names = ["title", "buttons", "now", "facts", "chart", "runs", "lineage", "data", "definition"];
  const parts = Object.fromEntries(names.map((part) => [part, html("div", { class: part })]));
  const said = html("p", { role: "status" });
  const range = html("select", { "aria-label": "Period", onchange: () => update() }, Object.keys(RANGES).map((label) => html("option", {}, label)));
  let shownVersion;
  main.replaceChildren(
    html("a", { href: "#" }, "← All pipelines"),
    html("header", {}, parts.title, parts.buttons),
    parts.now,
    said,
    parts.facts,
    card("Runs", html("div", {}, parts.chart, parts.runs), range),
    card("Lineage", parts.lineage),
    html("div", { class: "pair" }, parts.definition, parts.data),
  );

  function button(label, action, enabled, question) {
    async function onclick(event) {
      // Airflow's frame allows no dialogs, so a second click confirms.
      if (question && said.textContent !== question) return void (said.textContent = question);
      event.target.disabled = true;
      said.textContent = await api(`${path}/${action}`, "POST").then(() => "", (error) => error.message);
      await update();
    }
    return html("button", { onclick, disabled: !enabled, class: action }, label);
  }

  async function showData(pipeline) {
    const { columns, error } = await api(`${path}/columns`);
    let rows = muted(error ?? "Sample rows need the permission to trigger this DAG.");
    if (!error && pipeline.may.trigger) {
      const asTable = (sample) => table(sample.columns, sample.rows.map((row) => row.map((cell) => cell ?? muted("NULL"))));
      rows = await api(`${path}/sample`).then(asTable, (failure) => muted(failure.message));
    }
    const described = columns.map((column) => [column.name, html("code", {}, column.type), column.comment]);
    draw(parts.data, card("Sample rows", rows), !error && card("Columns", table(["Name", "Type", "Comment"], described)));
  }

  function showDefinition({ query, expectations, file, line }) {
    const rules = expectations.map((rule) => [rule.name, html("code", {}, rule.condition), rule.action, count(rule.violations)]);
    draw(
      parts.definition,
      card("Definition", query ? html("pre", {}, query) : muted("You may not read this DAG's code."), muted(`${file.split("/").at(-1)}:${line}`)),
      rules.length > 0 && card("Expectations", table(["Name", "Condition", "Action", "Violations, last batch"], rules)),
    );
  }

  async function update() {
    const pipeline = await api(path);
    const { may, paused, runs } = pipeline;
    const isActive = runs.some((run) => ["queued", "running"].includes(run.state));
    const isSql = "expectations" in pipeline;
    const warning = pipeline.kind === "streaming table" && "This drops rows that the sources no longer hold. Click again to go on.";
    draw(parts.title, html("h1", {}, name), muted(`${pipeline.kind} · ${pipeline.schedule} · `), html("a", airflowLink("dags", name), "Open the DAG"));
    draw(
      parts.buttons,
      button("Refresh", "refresh", may.trigger && !paused),
      isSql && button("Full refresh", "full-refresh", may.trigger && !paused, warning),
      button("Stop", "stop", may.stop && isActive),
      paused ? button("Resume", "resume", may.pause) : button("Pause", "pause", may.pause),
    );
    draw(parts.now, badge(pipeline.state), " ", pipeline.why);
    draw(
      parts.facts,
      figure("Refreshed", when(pipeline.last_refreshed)),
      figure("Last outcome", badge(pipeline.last_outcome) ?? muted("none")),
      isSql && figure("Rows", count(pipeline.rows) ?? muted("none")),
      figure("Next run", when(pipeline.next_run, "not planned")),
    );
    draw(parts.chart, runsChart(name, runs, RANGES[range.value]));
    const latest = runs.slice(0, 5).map((run) => [
      html("a", airflowLink("dags", name, "runs", run.run_id), when(run.start)),
      badge(run.outcome),
      run.seconds == null ? "" : `${run.seconds} s`,
      count(run.rows_written),
      run.reason,
    ]);
    draw(parts.runs, runs.length ? table(["Started", "Outcome", "Took", "Rows written", "Reason"], latest) : muted("No runs in the last 48 hours."));
    if (isSql) showDefinition(pipeline);

    // These read other DAGs and the target itself, so they wait until something has happened.
    const version = `${pipeline.state} ${pipeline.last_refreshed}`;
    if (version === shownVersion) return;
    const lineage = await api(`${path}/lineage`);
    draw(parts.lineage, lineageChart(name, lineage), lineage.is_cut && html("p", {}, muted("Only the nearest are shown.")));
    if (isSql && !isActive) await showData(pipeline);
    shownVersion = version;
  }
  return update;
}

let current;

async function route() {
  const name = decodeURIComponent(location.hash.slice(1));
  const update = (current = name ? pipelineView(name) : listView());
  while (update === current) {
    if (!document.hidden) {
      problem.textContent = await update().then(() => "", (error) => error.message);
      problem.hidden = !problem.textContent;
    }
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
}

function followTheme() {
  const outer = window.parent.document.documentElement;
  const prefersDark = () => ({ dark: true, light: false })[localStorage.getItem("theme")] ?? matchMedia("(prefers-color-scheme: dark)").matches;
  const apply = () => document.documentElement.classList.toggle("dark", window.parent === window ? prefersDark() : outer.classList.contains("dark"));
  if (window.parent !== window) new MutationObserver(apply).observe(outer, { attributeFilter: ["class"] });
  apply();
}

followTheme();
addEventListener("hashchange", route);
route();
