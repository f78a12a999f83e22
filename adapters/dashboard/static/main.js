// The entry point: sign-in links, filters, menus and keyboard shortcuts.

import { drawCharts } from "./charts.js";
import { localizeTimes } from "./formatting.js";
import { startUpdates, updatePage } from "./updates.js";

const FILTER_DELAY_MS = 150;
let filterTimer;

// A sign-in link has its token in the fragment, which no server or proxy receives.
function signInFromLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  history.replaceState(null, "", location.pathname + location.search);
  const form = document.getElementById("sign-in");
  if (!form) return;
  form.elements.token.value = token;
  form.submit();
}

function applyFilters(form) {
  const fields = [...new FormData(form)].filter(([, value]) => value);
  history.replaceState(null, "", `?${new URLSearchParams(fields)}`);
  clearTimeout(filterTimer);
  filterTimer = setTimeout(updatePage, FILTER_DELAY_MS);
}

function closeMenus(clickedElement) {
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (menu.contains(clickedElement)) continue;
    if (menu.contains(document.activeElement)) menu.querySelector("summary").focus();
    menu.open = false;
  }
}

document.addEventListener("input", ({ target }) => {
  if (target.closest("#filters")) applyFilters(target.form);
});
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  // A second click must not send the command twice.
  for (const button of event.target.querySelectorAll("button")) button.disabled = true;
});
document.addEventListener("click", ({ target }) => closeMenus(target));
document.addEventListener("keydown", (event) => {
  const search = document.getElementById("search");
  if (event.key === "Escape") closeMenus(null);
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
  }
});
addEventListener("hashchange", signInFromLink);
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawCharts({ force: true }));

history.replaceState(null, "", location.href); // after a POST, a reload is then a GET
signInFromLink();
localizeTimes(document);
drawCharts();
startUpdates();
