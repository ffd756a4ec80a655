import { airflowLink, pipelineHref, svg, tone } from "./dom.js";

const HOUR = 3600 * 1000;

/** A bar for each run of the last 48 hours: placed by its start, as tall as its duration, coloured by its outcome. */
export function runsChart(name, runs, hours) {
  const [width, height, left, base] = [1000, 150, 44, 126];
  const now = Date.now();
  const x = (moment) => left + (width - left - 8) * (1 - (now - moment) / (hours * HOUR));
  const shown = runs.filter((run) => run.start && x(new Date(run.start)) >= left);
  const duration = (run) => run.seconds ?? (now - new Date(run.start)) / 1000;
  const longest = Math.ceil(Math.max(1, ...shown.map(duration)));

  const grid = [0, 0.5, 1].flatMap((share) => [
    svg("line", { x1: left, x2: width, y1: base - share * 110, y2: base - share * 110 }),
    svg("text", { x: left - 6, y: base - share * 110 + 4, "text-anchor": "end" }, `${longest * share} s`),
  ]);
  const times = [0, 1, 2, 3, 4, 5, 6].map((step) => {
    const moment = new Date(now - (step * hours * HOUR) / 6);
    const label = moment.toLocaleString("en-GB", { weekday: hours > 12 ? "short" : undefined, hour: "2-digit", minute: "2-digit" });
    const anchor = { 0: "end", 6: "start" }[step] ?? "middle";
    return svg("text", { x: x(moment), y: height - 6, "text-anchor": anchor }, step ? label : "now");
  });
  const bars = shown.toReversed().map((run) => {
    const tall = Math.max(4, (duration(run) / longest) * 110);
    const label = `${new Date(run.start).toLocaleString()}: ${run.outcome}, ${duration(run).toFixed(1)} s`;
    const bar = { x: x(new Date(run.start)) - 3, y: base - tall, width: 6, height: tall, rx: 1.5, class: tone(run.outcome) };
    return svg("a", { ...airflowLink("dags", name, "runs", run.run_id), "aria-label": label }, svg("rect", bar, svg("title", {}, label)));
  });
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, class: "runs", "aria-label": "Runs" }, grid, times, bars);
}

/** Tables and pipelines in columns, sources on the left. */
export function lineageChart(name, { nodes, edges }) {
  const [boxWidth, boxHeight, across, down] = [210, 32, 256, 44];
  const levels = [...new Set(nodes.map((node) => node.level))].sort((a, b) => a - b);
  const columns = levels.map((level) => nodes.filter((node) => node.level === level));
  const height = Math.max(...columns.map((column) => column.length)) * down;
  const places = new Map(
    columns.flatMap((column, c) => column.map((node, r) => [node.id, [c * across + 2, (height - column.length * down) / 2 + r * down + 6]])),
  );
  const lines = edges.map(([from, to]) => {
    const [[x1, y1], [x2, y2]] = [places.get(from), places.get(to)];
    const [start, middle] = [x1 + boxWidth, boxHeight / 2];
    return svg("path", { d: `M${start},${y1 + middle} C${start + 30},${y1 + middle} ${x2 - 30},${y2 + middle} ${x2},${y2 + middle}` });
  });
  const boxes = nodes.map((node) => {
    const [x, y] = places.get(node.id);
    const kind = node.id === name ? "here" : node.state ? "pipeline" : "table";
    return svg(
      node.state ? "a" : "g",
      { href: node.state && pipelineHref(node.id), class: kind },
      svg("title", {}, node.state ? `${node.label}: ${node.state}` : node.label),
      svg("rect", { x, y, width: boxWidth, height: boxHeight, rx: 6 }),
      node.state && svg("circle", { cx: x + 13, cy: y + boxHeight / 2, r: 4, class: tone(node.state) }),
      svg("text", { x: x + (node.state ? 24 : 12), y: y + 20 }, node.label.length > 27 ? `…${node.label.slice(-26)}` : node.label),
    );
  });
  return svg("svg", { width: (levels.length - 1) * across + boxWidth + 4, height, class: "lineage", "aria-label": "Lineage" }, lines, boxes);
}
