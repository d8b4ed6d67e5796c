// All pools at a glance, the troubled ones first.

import { sparkline } from "./chart.js";
import { html } from "./dom.js";
import { eventList } from "./events.js";
import { badge, criticalTime, health } from "./health.js";
import { count, number, sentence, span } from "./show.js";

function card(pool, series) {
  const verdict = health(pool);
  const { name, value } = criticalTime(pool);
  const figure = (title, text, more) => html("div", html("small", title), html("b", text), more && html("span", more));
  return html(`a.card.pool.${verdict.tone}`, { href: `#${new URLSearchParams({ pool: pool.name })}` },
    html("div.row", html("h2", { title: pool.name }, pool.name), badge(verdict)),
    html("div.figures",
      figure(name, span(value), pool.sla && ` / ${span(pool.sla_limit)}`),
      figure("Backlog", number(pool.backlog)),
      figure("Workers", number(pool.workers.running), ` / ${pool.max}`)),
    sparkline(series),
    html("p", sentence(pool.warnings[0] ?? pool.reasons.join("; "))));
}

function headline(pools) {
  const troubled = pools.filter((pool) => health(pool).troubled).length;
  if (!pools.length) return "There is no pool yet";
  if (!troubled) return pools.length === 1 ? "The pool is well" : `All ${pools.length} pools are well`;
  return `${troubled} of ${count(pools.length, "pool")} ${troubled === 1 ? "needs" : "need"} attention`;
}

export function overview({ pools }, past) {
  const urgency = (pool) => (health(pool).tone === "good" ? Infinity : health(pool).rank);
  const sorted = pools.toSorted((a, b) => urgency(a) - urgency(b) || 0);
  const total = (of) => (pools.some((pool) => of(pool) != null) ? pools.reduce((sum, pool) => sum + of(pool), 0) : null);
  const series = new Map(Object.entries(past.series ?? {}));
  return [
    html("div.heading", html("div",
      html("h1", headline(pools)),
      html("p.muted", [
        count(total((pool) => pool.workers.running), "worker"),
        `backlog ${number(total((pool) => pool.backlog))}`,
        `${number(total((pool) => pool.arrival_rate))} messages a second`].join(" · ")))),
    html("div.pools", sorted.map((pool) => card(pool, series.get(pool.name)))),
    html("section.card", html("h2", "What happened"), eventList(past.events, true)),
  ];
}
