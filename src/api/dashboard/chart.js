// Critical time, backlog and workers, drawn on one time axis.

import { html, svg } from "./dom.js";
import { look } from "./events.js";
import { clock, day, moment, number, seconds, span } from "./show.js";

const LEFT = 52, RIGHT = 8, TITLE = 42, AXIS = 26, MARKS = 20;
const TIME_STEPS = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600, 43200, 86400, 172800, 432000, 864000];
/** A line goes on over a gap of this many seconds, as estimates come in lumps. */
const BRIDGED = 8;

// Each line is a key of the points, how it is drawn, and its name.
const PANELS = [
  { title: "Critical time", height: 120, show: span, lines: [
    ["worst_critical_time", "band", "worst"], ["critical_time", "curve"], ["limit", "limit", "SLA"]] },
  { title: "Backlog", height: 64, show: number, whole: true, lines: [["backlog", "area"]] },
  { title: "Workers", height: 84, show: number, whole: true, lines: [
    ["desired", "wish", "desired"], ["running", "stairs", "running"]] },
];

/** A round top for an axis, whose half is round too. */
function ceiling(most, whole) {
  const wanted = Math.max(most * 1.05, whole ? 2 : 0.002);
  const unit = 10 ** Math.floor(Math.log10(wanted));
  const tops = [1.2, 1.6, 2, 3, 4, 6, 8, 10].map((factor) => factor * unit);
  return tops.find((top) => top >= wanted && (!whole || top % 2 === 0));
}

/** The stretches without a gap, as lists of `[time, value]`. */
function stretches({ points, step }, key, stepped) {
  const all = [];
  let last = -Infinity;
  for (const { at, [key]: value } of points) {
    if (value == null) continue;
    if (at - last > Math.max(step, BRIDGED)) all.push([]);
    all.at(-1).push(...(stepped ? [[at, value], [at + step, value]] : [[at + step / 2, value]]));
    last = at;
  }
  return all;
}

function line(series, key, style, x, y) {
  const parts = stretches(series, key, ["stairs", "wish", "limit"].includes(style));
  const through = (part) => part.map(([at, value]) => `${x(at).toFixed(1)},${y(value).toFixed(1)}`).join("L");
  const closed = (part) => `M${through([[part[0][0], 0], ...part, [part.at(-1)[0], 0]])}Z`;
  return svg(`g.${style}`,
    svg("path.fill", { d: parts.map(closed).join("") }),
    svg("path.stroke", { d: parts.map((part) => `M${through(part)}h0`).join("") }));
}

const highest = (series, keys) => Math.max(0, ...series.points.flatMap((point) => keys.map((key) => point[key] ?? 0)));

function legend(lines, top, width) {
  let left = width - RIGHT + 14;
  return lines.toReversed().map(([, style, name]) => {
    left -= 36 + 6 * name.length;
    return svg(`g.${style}`, svg("path.stroke.key", { d: `M${left},${top - 16}h14` }),
      svg("text", { x: left + 20, y: top - 12 }, name));
  });
}

function panel({ title, height, show, whole, lines }, top, series, x, width, percentile) {
  // While a step is one reading, its worst is its mean.
  lines = lines.filter(([, style]) => style !== "band" || series.step > 2);
  const peak = highest(series, lines.map(([key]) => key)) || 1;
  const unit = whole || peak < 120 ? 1 : peak < 7200 ? 60 : 3600;
  const most = unit * ceiling(peak / unit, whole);
  const y = (value) => top + height * (1 - value / most);
  const named = lines.map(([key, style, name]) => [key, style, style === "curve" ? percentile : name]);
  return svg("g",
    svg("text.title", { x: 0, y: top - 12 }, title),
    legend(named.filter(([, , name]) => name), top, width),
    [0, most / 2, most].map((value) => [
      svg("path.grid", { d: `M${LEFT},${Math.round(y(value)) + 0.5}H${width - RIGHT}` }),
      svg("text.end", { x: LEFT - 8, y: y(value) + 4 }, value ? show(value) : "0")]),
    lines.map(([key, style]) => line(series, key, style, x, y)));
}

function timeAxis({ from, to }, x, width, bottom) {
  const step = TIME_STEPS.find((step) => (step / (to - from)) * width > 90) ?? TIME_STEPS.at(-1);
  const zone = new Date().getTimezoneOffset() * 60;
  const ticks = [];
  for (let at = Math.ceil((from - zone) / step) * step + zone; x(at) < width - 20 && at < to; at += step) {
    const label = (at - zone) % 86400 ? clock(at).slice(0, step < 60 ? 8 : 5) : day(at);
    ticks.push(svg("text.middle", { x: x(at), y: bottom }, label));
  }
  return svg("g", ticks);
}

function mark(event, x, top) {
  const { tone } = look(event);
  const shape = { up: "m-4,3h8l-4,-7z", down: "m-4,-4h8l-4,7z" }[tone] ?? "m-4,0l4,-4l4,4l-4,4z";
  return svg(`path.mark.${tone}`, { d: `M${x(seconds(event.at)).toFixed(1)},${top}${shape}` });
}

function tip(series, events, x, pointer, width, percentile) {
  const distance = (at) => Math.abs(x(at) - pointer);
  const point = series.points.find(({ at }) => x(at) <= pointer && pointer <= x(at + series.step));
  const near = events.filter((event) => distance(seconds(event.at)) <= 6).slice(-3);
  if (!point && !near.length) return null;
  const row = (name, value) => html("div.pair", html("span", name), html("b", value));
  return html(`div.tip.${pointer > width / 2 ? "left" : "right"}`,
    point && [
      html("time", moment(point.at)),
      row(`Critical time, ${percentile}`, span(point.critical_time)),
      series.step > 2 && row("At its worst", span(point.worst_critical_time)),
      row("Backlog", number(point.backlog)),
      row("Arrivals a second", number(point.arrived / series.step)),
      row("Running / desired", `${number(point.running)} / ${number(point.desired)}`)],
    near.map(look).map(({ tone, label, text }) => html("p", html(`span.tag.${tone}`, label), " ", text)));
}

/** A history that is shorter than its range fills the width. */
function fitted(series) {
  const first = Math.min(series.points[0]?.at ?? series.from, series.to - 10 * series.step, series.to - 60);
  return { ...series, from: Math.max(series.from, first) };
}

/** `pointer` is how far from the left the mouse or finger is, if it is on the chart. */
export function chart({ series, events, width, pointer, percentile }) {
  series = fitted(series);
  const x = (at) => LEFT + (width - LEFT - RIGHT) * Math.min(1, Math.max(0, (at - series.from) / (series.to - series.from)));
  let bottom = 0;
  const panels = PANELS.map((each) => {
    bottom += TITLE + each.height;
    return panel(each, bottom - each.height, series, x, width, percentile);
  });
  const marked = events.filter((event) => ["scale", "operator", "alert"].includes(event.kind) && seconds(event.at) >= series.from);
  const height = bottom + MARKS + AXIS - 6;
  const label = "Critical time, backlog and workers over time";
  return html("div.chart",
    svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label },
      panels,
      svg("g", marked.map((event) => mark(event, x, bottom + MARKS / 2 + 1))),
      timeAxis(series, x, width, height - 4),
      pointer > LEFT && svg("path.cursor", { d: `M${pointer},${TITLE}V${bottom + MARKS}` })),
    pointer > LEFT && tip(series, marked, x, pointer, width, percentile));
}

/** Workers, and critical time against the SLA, without axes. */
export function sparkline(series = { points: [] }) {
  const { from, to } = fitted(series);
  const x = (at) => (300 * (at - from)) / (to - from);
  const draw = (keys, styles, height) => {
    const most = highest(series, keys) || 1;
    return keys.map((key, index) => line(series, key, styles[index], x, (value) => 56 - (height * value) / most));
  };
  return svg("svg.spark", { viewBox: "0 0 300 56", preserveAspectRatio: "none", "aria-hidden": true },
    draw(["running"], ["stairs"], 32), draw(["limit", "critical_time"], ["limit", "curve"], 52));
}
