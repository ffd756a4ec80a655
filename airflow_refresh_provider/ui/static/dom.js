// Everything is built from nodes and never from markup, so names, SQL and data stay text.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export function table(headings, rows) {
  const head = html("tr", {}, headings.map((heading) => html("th", { scope: "col" }, heading)));
  const body = rows.map((cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell))));
  return html("div", { class: "scrolls" }, html("table", {}, html("thead", {}, head), html("tbody", {}, body)));
}

const TONES = {
  good: ["fresh", "recomputed", "incremental", "appended", "success"],
  busy: ["running", "queued", "due", "signalled", "starting"],
  waiting: ["cooldown", "debounce", "tick", "partial", "upstream"],
  bad: ["failed", "fault", "error", "blocked", "retry", "parked"],
};

export const tone = (word) => Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "quiet";

export const badge = (word) => word && html("span", { class: `badge ${tone(word)}` }, word.replace("_", " "));

export const muted = (text) => html("span", { class: "muted" }, text);

export const count = (number) => number?.toLocaleString();

export const pipelineHref = (name) => `#${encodeURIComponent(name)}`;

const relative = new Intl.RelativeTimeFormat("en", { numeric: "auto" });
const UNITS = Object.entries({ day: 86400, hour: 3600, minute: 60, second: 1 });

export function when(moment, otherwise = "never") {
  if (!moment) return muted(otherwise);
  const seconds = (new Date(moment) - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? UNITS.at(-1);
  const text = relative.format(Math.trunc(seconds / size), unit);
  return html("time", { datetime: moment, title: new Date(moment).toLocaleString() }, text);
}

/** The attributes of a link into Airflow's own UI. */
export function airflowLink(...path) {
  const href = new URL(`../${path.map(encodeURIComponent).join("/")}`, location.href).href;
  const onclick = (event) => {
    if (window.parent === window || event.ctrlKey || event.metaKey) return;
    // Airflow's frame may not navigate its parent, but a link in the parent may.
    event.preventDefault();
    Object.assign(window.parent.document.createElement("a"), { href }).click();
  };
  return { href, onclick };
}
