// Keeps a page current: fetches its URL again, and patches the document in place.

import { drawCharts } from "./charts.js";
import { localizeTimes } from "./formatting.js";

const MIN_INTERVAL_MS = 5000; // the width of a new time bucket
const MAX_INTERVAL_MS = 30000;
const INTERVAL_PER_RESPONSE_TIME = 30; // so that a slow page takes a small share of the engine's time
const TIMEOUT_MS = 10000;

let timer;
let currentRequest;
let updatedAt = new Date();

export function startUpdates() {
  if (!document.querySelector("main[data-live]")) return;
  timer = setTimeout(updatePage, MIN_INTERVAL_MS);
  document.addEventListener("visibilitychange", updatePage);
}

export async function updatePage() {
  clearTimeout(timer);
  currentRequest?.abort();
  if (document.hidden) return;
  const request = (currentRequest = new AbortController());
  const startedAt = performance.now();
  let interval = MIN_INTERVAL_MS;
  try {
    const signal = AbortSignal.any([request.signal, AbortSignal.timeout(TIMEOUT_MS)]);
    const response = await fetch(location.href, { signal });
    if (response.redirected) return location.reload(); // the session has ended
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    interval = Math.max(interval, (performance.now() - startedAt) * INTERVAL_PER_RESPONSE_TIME);
    if (response.ok) patchDocument(page);
    else showFailure(page.getElementById("error")?.textContent ?? `The engine is unreachable (HTTP ${response.status}).`);
  } catch (error) {
    if (request.signal.aborted) return;
    showFailure("The engine is unreachable.");
    console.debug(error);
  }
  timer = setTimeout(updatePage, Math.min(interval, MAX_INTERVAL_MS));
}

function patchDocument(page) {
  if (!document.getElementById("header")) return location.reload(); // this was an error page
  localizeTimes(page);
  const callbacks = {
    beforeNodeMorphed(current, next) {
      if (current.dataset?.chart && next.dataset?.chart) {
        current.dataset.chart = next.dataset.chart;
        return false;
      }
      // Leave alone what the user is editing.
      return !current.matches?.("#filters:focus-within, .menu[open]");
    },
    beforeAttributeUpdated: (name) => name !== "open",
  };
  for (const id of ["header", "main"]) {
    Idiomorph.morph(document.getElementById(id), page.getElementById(id), { callbacks });
  }
  drawCharts();
  document.title = page.title;
  document.getElementById("connection").hidden = true;
  updatedAt = new Date();
}

function showFailure(reason) {
  const banner = document.getElementById("connection");
  const text = `${reason} This page shows the data of ${updatedAt.toLocaleTimeString()}, and keeps retrying.`;
  if (banner.textContent !== text) banner.textContent = text; // a screen reader repeats each change
  banner.hidden = false;
}
