// One verdict for a pool. The first that applies is given, and the earlier is the more urgent.

import { html } from "./dom.js";

const isLate = (pool) => pool.sla_limit != null && pool.critical_time.at_sla > pool.sla_limit;
const alert = (name) => (pool) => pool.alerts.includes(name);

const VERDICTS = [
  ["bad", "Workers failing", alert("workers_failing")],
  ["bad", "Metrics lost", alert("metrics_lost")],
  ["bad", "SLA missed", alert("sla_missed")],
  ["warn", "No data", (pool) => pool.backlog == null],
  ["warn", "Over the SLA", isLate],
  ["warn", "At maximum", alert("at_max")],
  ["warn", "Needs a look", (pool) => pool.warnings.length > 0],
  ["held", "Paused", (pool) => pool.hold && pool.hold.workers == null],
  ["held", "Overridden", (pool) => pool.hold],
  ["good", "SLA holds", (pool) => pool.sla && pool.critical_time.at_sla],
  ["good", "Idle", (pool) => pool.backlog === 0],
  ["good", "Working", () => true],
];

export function health(pool) {
  const rank = VERDICTS.findIndex(([, , applies]) => applies(pool));
  const [tone, label] = VERDICTS[rank];
  return { rank, tone, label, troubled: tone === "bad" || tone === "warn", late: isLate(pool) };
}

export const badge = ({ tone, label }) => html(`span.badge.${tone}`, label);

/** The percentile that a pool is judged by, and its value. */
export const criticalTime = (pool) => ({
  name: `p${pool.sla_percentile ?? 95}`,
  value: (pool.sla ? pool.critical_time.at_sla : pool.critical_time.p95) || null,
});
