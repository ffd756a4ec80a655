import { readAddress, shareHistoryWithOuter, tellOuter } from "./address.js";
import { html } from "./dom.js";
import { overview } from "./overview.js";
import { pipelineView } from "./pipeline.js";
import { zone } from "./time.js";

const POLL_MS = 3000;
const main = document.querySelector("main");
const problem = document.querySelector("#problem");
let current;
let lastOverview = "#";

function route(event) {
  const before = event && new URL(event.oldURL).hash;
  if (before?.startsWith("#?") || before === "") lastOverview = before || "#";
  tellOuter();
  const { name } = readAddress();
  poll((current = name ? pipelineView(name, lastOverview) : overview()));
}

async function poll(view) {
  const show = () => main.replaceChildren(...view.nodes);
  show();
  while (view === current) {
    if (!document.hidden) {
      const error = await view.update().catch((failure) => failure);
      if (view !== current) return;
      problem.textContent = error?.message ?? "";
      problem.hidden = !error;
      // What may no longer be seen doesn't stay on the screen.
      if (error?.isGone) main.replaceChildren(html("a", { href: "#" }, "← All pipelines"));
      else if (!error && !view.nodes[0].isConnected) show();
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
document.querySelector("#zone").textContent = `Times are in ${zone}.`;
shareHistoryWithOuter();
addEventListener("hashchange", route);
route();
