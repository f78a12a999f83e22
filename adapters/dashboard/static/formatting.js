// Numbers and times for the charts, and times in the browser's time zone.

const compactNumber = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const exactNumber = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const percentage = new Intl.NumberFormat("en", { style: "percent", maximumFractionDigits: 1 });
const dateTime = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });
const DURATION_UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];

export function formatValue(value, unit, isCompact = false) {
  if (value === null) return "–";
  if (unit === "share") return percentage.format(value);
  if (unit === "number") return (isCompact ? compactNumber : exactNumber).format(value);
  const [size, name] = DURATION_UNITS.find(([size]) => value >= size) ?? DURATION_UNITS.at(-1);
  return `${compactNumber.format(value / size)} ${name}`;
}

export function formatTimeRange(startSeconds, endSeconds) {
  return dateTime.formatRange(startSeconds * 1000, endSeconds * 1000);
}

export function localizeTimes(root) {
  for (const element of root.querySelectorAll("time")) {
    element.textContent = dateTime.format(new Date(element.dateTime));
  }
}
