// Tables and pipelines in columns, sources on the left.

import { hrefOf } from "./address.js";
import { svg } from "./dom.js";
import { inWords, tone } from "./parts.js";
import { age } from "./time.js";

const [BOX_WIDTH, BOX_HEIGHT, ACROSS, DOWN, LONGEST_LABEL] = [210, 42, 256, 52, 26];

/** For each node, those that an edge leads to from it. */
function neighbours(edges) {
  const found = new Map();
  for (const [from, to] of edges) found.has(from) ? found.get(from).push(to) : found.set(from, [to]);
  return found;
}

const reversed = (edges) => edges.map(([from, to]) => [to, from]);

function reach(ids, next) {
  const reached = new Set(ids);
  for (const id of reached) next.get(id)?.forEach((other) => reached.add(other));
  return reached;
}

function only(kept, { nodes, edges }) {
  return { nodes: nodes.filter((node) => kept.has(node.id)), edges: edges.filter((edge) => edge.every((id) => kept.has(id))) };
}

/** The nodes that pass a test, with all that is upstream and downstream of them. */
export function around(graph, test) {
  const ids = graph.nodes.filter(test).map((node) => node.id);
  return only(new Set([...reach(ids, neighbours(graph.edges)), ...reach(ids, neighbours(reversed(graph.edges)))]), graph);
}

/** The parts that no edge joins, those that need attention first. */
export function islands(graph) {
  const next = neighbours([...graph.edges, ...reversed(graph.edges)]);
  const [placed, found] = [new Set(), []];
  for (const { id } of graph.nodes) {
    if (placed.has(id)) continue;
    const island = reach([id], next);
    island.forEach((member) => placed.add(member));
    found.push(only(island, graph));
  }
  const needsCare = (island) => island.nodes.some((node) => node.needs_attention);
  return found.sort((a, b) => needsCare(b) - needsCare(a) || b.nodes.length - a.nodes.length);
}

/** Each node stands level with those that it reads, as far as there is room. That keeps most edges from crossing. */
function layOut({ nodes, edges }) {
  const [places, inputs] = [new Map(), neighbours(reversed(edges))];
  const levels = [...new Set(nodes.map((node) => node.level))].sort((a, b) => a - b);
  levels.forEach((level, column) => {
    const wanted = nodes.filter((node) => node.level === level).map(({ id }) => {
      const rows = (inputs.get(id) ?? []).filter((input) => places.has(input)).map((input) => places.get(input).y);
      return { id, y: rows.length ? rows.reduce((sum, y) => sum + y) / rows.length : 0 };
    });
    let free = 2;
    for (const { id, y } of wanted.sort((a, b) => a.y - b.y)) {
      places.set(id, { x: column * ACROSS + 2, y: Math.max(y, free) });
      free = places.get(id).y + DOWN;
    }
  });
  return places;
}

function box(node, { x, y }, isHere) {
  const letters = [...node.label];
  const label = letters.length > LONGEST_LABEL ? `…${letters.slice(1 - LONGEST_LABEL).join("")}` : node.label;
  const note = node.state ? `${inWords(node.state)}${node.lag_seconds ? ` · lag ${age(node.lag_seconds)}` : ""}` : "source";
  const kind = node.state ? `pipeline ${node.needs_attention ? "bad" : tone(node.state)}` : "table";
  return svg(
    node.state ? "a" : "g",
    { href: node.state && hrefOf(node.id), class: isHere ? `${kind} here` : kind },
    svg("title", {}, node.state ? `${node.label}: ${node.why}` : node.label),
    svg("rect", { x, y, width: BOX_WIDTH, height: BOX_HEIGHT, rx: 6 }),
    svg("text", { x: x + 10, y: y + 17 }, label),
    svg("text", { x: x + 10, y: y + 33, class: "note" }, note),
  );
}

export function graphChart(graph, here) {
  const places = layOut(graph);
  const lines = graph.edges.map(([from, to]) => {
    const [start, end] = [places.get(from), places.get(to)];
    const [x1, y1, x2, y2] = [start.x + BOX_WIDTH, start.y + BOX_HEIGHT / 2, end.x, end.y + BOX_HEIGHT / 2];
    return svg("path", { d: `M${x1},${y1} C${x1 + 30},${y1} ${x2 - 30},${y2} ${x2},${y2}` });
  });
  const furthest = (axis) => Math.max(...[...places.values()].map((place) => place[axis]));
  const size = { width: furthest("x") + BOX_WIDTH + 2, height: furthest("y") + DOWN };
  const boxes = graph.nodes.map((node) => box(node, places.get(node.id), node.id === here));
  return svg("svg", { ...size, class: "lineage", "aria-label": "Lineage" }, lines, boxes);
}
