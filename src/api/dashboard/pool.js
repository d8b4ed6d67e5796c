// One pool: whether its SLA holds, what queuepace did, and why.

import { chart } from "./chart.js";
import { html } from "./dom.js";
import { eventList } from "./events.js";
import { badge, criticalTime, health } from "./health.js";
import { count, moment, number, percent, seconds, sentence, span } from "./show.js";

export const RANGES = ["5m", "15m", "1h", "6h", "24h", "7d", "30d"];
export const MOST_EVENTS = 500;

function heading(pool) {
  const button = (action, text) => html("button", { "data-action": action }, text);
  const facts = [
    pool.sla ? `SLA ${pool.sla}` : "No SLA",
    `${pool.queues.length === 1 ? "queue" : "queues"} ${pool.queues.join(", ")}`,
    `profile ${pool.profile}`,
    `${pool.min} to ${count(pool.max, "worker")}`.replaceAll(" ", "\u00a0")];
  return html("div.heading",
    html("div", html("div.row", html("h1", pool.name), badge(health(pool))), html("p.muted", facts.join(" · "))),
    html("div.row", pool.hold ? button("resume", "Resume") : button("pause", "Pause"), button("scale", "Override…")));
}

function notes(pool, shown) {
  const { hold } = pool;
  const what = hold?.workers == null ? "Paused" : `Held at ${count(hold.workers, "worker")}`;
  return html("div.notes",
    hold && html("p.note.held", `${what} until ${hold.until ? moment(seconds(hold.until)) : "it is resumed"}.`),
    pool.warnings.filter((text) => !shown.includes(text)).map((text) => html("p.note.warn", sentence(text))));
}

function tiles(pool, totals, range) {
  const tile = (title, value, detail, bad) =>
    html("div.card.tile", html("small", title), html(bad ? "b.bad" : "b", value), html("span", detail));
  const { name, value } = criticalTime(pool);
  const { running, starting, draining } = pool.workers;
  const moving = [starting && `${starting} starting`, draining && `${draining} draining`].filter(Boolean);
  const kept = totals?.finished ? 1 - totals.late / totals.finished : null;
  const source = pool.critical_time.source === "estimate" ? "estimated" : "reported";
  return html("div.tiles",
    tile(`Critical time, ${name}`, span(value), `${source}, last 5 min`, health(pool).late),
    tile("Backlog", number(pool.backlog), `${number(pool.arrival_rate)}/s in, ${number(pool.completion_rate)}/s out`),
    tile("Workers", number(running), moving.join(", ") || `${number(pool.desired)} desired`),
    tile(`In time, ${range}`, percent(kept), kept == null ? (pool.sla ? "none has finished" : "there is no SLA") : `${number(totals.late)} of ${number(totals.finished)} late`,
      kept != null && kept < pool.sla_percentile / 100),
    tile(`Worker-hours, ${range}`, ...usage(totals, pool.cost_per_hour)));
}

/** What was used, beside a pool that is always as large as at the peak. */
function usage(totals, price) {
  if (!totals) return ["–", "no history"];
  const cost = (hours) => (price == null ? "" : ` (cost ${(hours * price).toFixed(2)})`);
  const [used, fixed] = [totals.worker_seconds / 3600, (totals.peak_workers * totals.seconds) / 3600];
  return [[number(used), html("span", cost(used))], `${number(fixed)} at a fixed ${totals.peak_workers}${cost(fixed)}`];
}

function charts(pool, past, { range, width, pointer }) {
  const link = (each) => html("a", { href: `#${new URLSearchParams({ pool: pool.name, range: each })}`, "aria-current": each === range }, each);
  const { series, events = [], problem } = past;
  return html("section.card",
    html("div.row.wrap",
      html("p.why", html("small", "Why"), sentence(pool.reasons.join("; ") || "waiting for the first readings")),
      html("nav.ranges", { "aria-label": "Time range" }, RANGES.map(link))),
    series ? chart({ series, events, width, pointer, percentile: criticalTime(pool).name }) : html("p.empty", sentence(problem ?? "loading")),
    events.length >= MOST_EVENTS && html("small", `Only the latest ${MOST_EVENTS} events are marked; queuepace history has them all.`));
}

function workers(pool) {
  const fact = (name, value) => html("div.pair", html("span", name), html("b", value));
  const tones = { running: "good", starting: "held", draining: "warn" };
  const row = ({ name, state, weight }) =>
    html("li", html("code", { title: name }, weight > 1 ? `${name} ×${weight}` : name), html(`span.badge.${tones[state]}`, state));
  return html("section.card",
    html("h2", "Workers"),
    pool.containers.length ? html("ul.workers", { tabindex: 0 }, pool.containers.map(row)) : html("p.empty", pool.workers.running == null ? "Not known." : "None is running."),
    html("div.facts",
      fact("A message takes", span(pool.service_time)),
      fact("A start takes", span(pool.startup_time)),
      fact("Oldest message", span(pool.oldest_age || null))));
}

export function poolPage(pool, status, past, view) {
  return [
    heading(pool),
    notes(pool, status.warnings),
    tiles(pool, past.series?.totals, view.range),
    charts(pool, past, view),
    html("div.columns", html("section.card", html("h2", "What happened"), eventList(past.events)), workers(pool)),
  ];
}
