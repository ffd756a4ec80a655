// Runs as a list that can be paged and filtered, and as a chart.

import { choose, readAddress } from "./address.js";
import { api } from "./api.js";
import { draw, html, svg } from "./dom.js";
import { badge, choice, count, inWords, muted, pipelineLink, runLink, table, tone } from "./parts.js";
import { exactly, onTheClock } from "./time.js";

const OUTCOMES = ["failed", "running", "queued", "success", "no_change", "incremental", "appended", "recomputed"];
const HOUR = 3600 * 1000;

/** Of one pipeline, or with no name of all. */
export function runList(name) {
  const body = html("div", { class: "run-list" });
  const turn = (changes) => (choose(changes), update());
  const options = { "": "All outcomes", ...Object.fromEntries(OUTCOMES.map((outcome) => [outcome, inWords(outcome)])) };
  const filter = choice("Outcome", options, readAddress().choices.outcome, (outcome) => turn({ outcome, page: null }));

  async function update() {
    const asked = location.hash;
    const { outcome, page = "1" } = readAddress().choices;
    const { runs, has_more } = await api("runs", { pipeline: name, outcome, page });
    if (asked !== location.hash) return;
    const rows = runs.map((run) => [
      html("a", runLink(run.name, run), run.start ? exactly(run.start) : run.run_id),
      ...(name ? [] : [pipelineLink(run.name)]),
      badge(run.outcome),
      run.seconds == null ? "" : `${run.seconds} s`,
      count(run.rows_written),
      run.reason,
    ]);
    const headings = ["Started", ...(name ? [] : ["Pipeline"]), "Outcome", "Took", "Rows written", "Reason"];
    const step = (label, by, enabled) => html("button", { disabled: !enabled, onclick: () => turn({ page: Number(page) + by }) }, label);
    draw(
      body,
      rows.length ? table("runs", headings, rows) : html("p", {}, muted("No such runs.")),
      html("div", { class: "buttons" }, step("Newer", -1, page > 1), muted(`Page ${page}`), step("Older", 1, has_more)),
    );
  }
  return { body, filter, update };
}

/** A bar for each run: placed by its start, as tall as its duration, coloured by its outcome. */
export function runsChart(name, runs, hours) {
  const [width, height, left, base, tallest, barWidth] = [1000, 150, 44, 126, 110, 6];
  const now = Date.now();
  const x = (moment) => left + (width - left - 8) * (1 - (now - new Date(moment)) / (hours * HOUR));
  const shown = runs.filter((run) => run.start && x(run.start) >= left);
  const duration = (run) => run.seconds ?? (now - new Date(run.start)) / 1000;
  const longest = Math.ceil(Math.max(1, ...shown.map(duration)));

  // Where runs crowd, the longest stands for them. Failures all stay, in full height and in front, so each takes a click.
  const slots = new Map();
  for (const run of shown.filter((run) => run.outcome !== "failed")) {
    const slot = Math.floor(x(run.start) / (barWidth + 1));
    if (!slots.has(slot) || duration(run) > duration(slots.get(slot))) slots.set(slot, run);
  }
  const bars = [...slots.values(), ...shown.filter((run) => run.outcome === "failed")].map((run) => {
    const tall = run.outcome === "failed" ? tallest + 10 : Math.max(4, (duration(run) / longest) * tallest);
    const label = `${exactly(run.start)}: ${inWords(run.outcome)}, ${duration(run).toFixed(1)} s`;
    const bar = { x: x(run.start) - barWidth / 2, y: base - tall, width: barWidth, height: tall, rx: 1.5, class: tone(run.outcome) };
    return svg("a", { ...runLink(name, run), "aria-label": label, tabindex: run.outcome === "failed" ? null : -1 }, svg("rect", bar, svg("title", {}, label)));
  });
  const grid = [0, 0.5, 1].flatMap((share) => [
    svg("line", { x1: left, x2: width, y1: base - share * tallest, y2: base - share * tallest }),
    svg("text", { x: left - 6, y: base - share * tallest + 4, "text-anchor": "end" }, `${longest * share} s`),
  ]);
  const times = [0, 1, 2, 3, 4, 5, 6].map((step) => {
    const moment = now - (step * hours * HOUR) / 6;
    const anchor = { 0: "end", 6: "start" }[step] ?? "middle";
    return svg("text", { x: x(moment), y: height - 6, "text-anchor": anchor }, step ? onTheClock(moment, hours > 12) : "now");
  });
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, class: "runs", "aria-label": "Runs" }, grid, times, bars);
}
