// Draws each element's data-chart specification (see charts.py) with uPlot.

import { formatTimeRange, formatValue } from "./formatting.js";

const chartsByElement = new Map();
const resizeObserver = new ResizeObserver((entries) => {
  for (const { target } of entries) chartsByElement.get(target)?.plot?.setSize(getSize(target));
});
// Each row is a tick spacing in seconds, its label, and a second line for a new year, month or day.
const TIME_LABELS = [
  [86400 * 28, "{MMM}", "\n{YYYY}", null, null, null, null, null, 1],
  [86400, "{MMM} {D}", null, null, null, null, null, null, 1],
  [60, "{HH}:{mm}", "\n{MMM} {D}", null, "\n{MMM} {D}", null, null, null, 1],
  [0.001, "{HH}:{mm}:{ss}", null, null, null, null, null, null, 1],
];
const DURATION_STEPS = [0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 172800, 604800, 2592000];

export function drawCharts({ force = false } = {}) {
  for (const [element, chart] of chartsByElement) {
    if (!element.isConnected) chart.destroy();
  }
  for (const element of document.querySelectorAll("[data-chart]")) {
    const previous = chartsByElement.get(element);
    if (!force && (previous?.source === element.dataset.chart || previous?.isSelecting)) continue;
    const cursor = previous?.plot && { left: previous.plot.cursor.left, top: previous.plot.cursor.top };
    previous?.destroy();
    new Chart(element, cursor);
  }
}

class Chart {
  constructor(element, cursor) {
    this.element = element;
    this.source = element.dataset.chart;
    this.specification = JSON.parse(this.source);
    chartsByElement.set(element, this);
    if (!this.specification.series.some((each) => each.values.some((value) => value !== null))) {
      element.append(createElement("p", "empty", "No data in this period"));
      return;
    }
    this.tooltip = createElement("div", "tooltip");
    this.tooltip.hidden = true;
    this.tooltip.role = "status";
    this.plot = new uPlot(this.buildOptions(cursor), buildData(this.specification), element);
    this.plot.over.append(this.tooltip);
    element.onkeydown = (event) => this.moveCursor(event);
    element.onblur = () => this.plot.setCursor({ left: -10, top: -10 });
    resizeObserver.observe(element);
  }

  get isSelecting() {
    return this.plot?.select.width > 0;
  }

  destroy() {
    this.plot?.destroy();
    this.element.replaceChildren();
    this.element.onkeydown = this.element.onblur = null;
    resizeObserver.unobserve(this.element);
    chartsByElement.delete(this.element);
  }

  buildOptions(cursor) {
    const { kind, unit, starts, resolution, series } = this.specification;
    const isFullScale = kind === "bars" && unit === "share";
    const axis = { stroke: getColor("muted"), font: "11px system-ui, sans-serif", ticks: { show: false } };
    const drawSeries = ({ color }) => {
      const stroke = getColor(`color-${color}`);
      if (kind === "line") return { stroke, width: 2, fill: `${stroke}1f`, points: { size: 4, fill: stroke } };
      return { fill: stroke, width: 0, points: { show: false }, paths: uPlot.paths.bars({ size: [isFullScale ? 0.94 : 0.8] }) };
    };
    return {
      ...getSize(this.element),
      padding: [this.specification.markers.length ? 18 : 8, 26, 0, 0],
      legend: { show: false },
      cursor: { ...cursor, y: false, points: { show: false }, drag: { setScale: false, dist: 8 } },
      scales: {
        x: { range: [starts[0], starts.at(-1) + resolution] },
        y: { range: (_, __, max) => [0, isFullScale ? 1 : Math.min(max * 1.1 || 1, unit === "share" ? 1 : Infinity)] },
      },
      axes: [
        { ...axis, size: 36, space: 80, grid: { show: false }, values: TIME_LABELS },
        {
          ...axis,
          size: 50,
          grid: { stroke: getColor("border"), width: 1 },
          values: (_, ticks) => ticks.map((tick) => formatValue(tick, unit, true)),
          ...(unit === "seconds" && { incrs: DURATION_STEPS }),
        },
      ],
      series: [{}, ...series.map(drawSeries).reverse()],
      hooks: {
        draw: [(plot) => this.drawMarkers(plot)],
        setCursor: [(plot) => this.showTooltip(plot)],
        setSelect: [(plot) => this.openSelection(plot)],
      },
    };
  }

  drawMarkers(plot) {
    const { ctx: context, bbox } = plot;
    const scale = uPlot.pxRatio;
    let labelEnd = 0;
    context.save();
    context.strokeStyle = context.fillStyle = getColor("text");
    Object.assign(context, { lineWidth: scale, font: `${10 * scale}px system-ui, sans-serif`, textAlign: "right", textBaseline: "top" });
    context.setLineDash([3 * scale, 3 * scale]);
    for (const [time, label] of this.specification.markers) {
      const x = plot.valToPos(time, "x", true);
      if (x < bbox.left || x > bbox.left + bbox.width) continue;
      context.stroke(new Path2D(`M ${x} 0 V ${bbox.top + bbox.height}`));
      if (x - context.measureText(label).width - 6 * scale > labelEnd) context.fillText(label, x - 3 * scale, 0);
      labelEnd = x;
    }
    context.restore();
  }

  showTooltip({ cursor, over }) {
    const { unit, starts, resolution, series } = this.specification;
    const start = starts[cursor.idx];
    this.tooltip.hidden = start === undefined;
    if (this.tooltip.hidden) return;
    const rows = series.map(({ name, color, values }) => {
      const row = createElement("div");
      row.append(createElement("span", `arm color-${color}`, name), createElement("b", "", formatValue(values[cursor.idx], unit)));
      return row;
    });
    this.tooltip.replaceChildren(createElement("small", "", formatTimeRange(start, start + resolution)), ...rows.reverse());
    const width = this.tooltip.offsetWidth;
    const left = cursor.left + 12 + width < over.clientWidth ? cursor.left + 12 : cursor.left - 12 - width;
    this.tooltip.style.left = `${Math.max(left, -over.offsetLeft)}px`;
  }

  moveCursor(event) {
    const times = this.plot.data[0];
    const last = times.length - 1;
    const current = this.plot.cursor.idx;
    const index = { ArrowLeft: (current ?? last + 1) - 1, ArrowRight: (current ?? -1) + 1, Home: 0, End: last }[event.key];
    if (index === undefined || event.altKey) return;
    event.preventDefault();
    this.plot.setCursor({ left: this.plot.valToPos(times[Math.max(0, Math.min(index, last))], "x"), top: 1 });
  }

  // A dragged range becomes the page's period, widened to whole buckets.
  openSelection(plot) {
    const { left, width } = plot.select;
    if (!width) return;
    const { resolution } = this.specification;
    const url = new URL(location);
    for (const [name, position, round] of [["since", left, Math.floor], ["until", left + width, Math.ceil]]) {
      const seconds = round(plot.posToVal(position, "x") / resolution) * resolution;
      url.searchParams.set(name, new Date(seconds * 1000).toISOString().replace(".000", ""));
    }
    location.assign(url);
  }
}

// Stacked bars are cumulative sums, drawn from the tallest to the shortest.
function buildData({ starts, resolution, series }) {
  const sums = starts.map(() => 0);
  const columns = series.map(({ values }) => values.map((value, index) => (value === null ? null : (sums[index] += value))));
  return [starts.map((start) => start + resolution / 2), ...columns.reverse()];
}

function getSize(element) {
  return { width: element.clientWidth, height: element.clientHeight };
}

function getColor(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function createElement(tag, className = "", textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent });
}
