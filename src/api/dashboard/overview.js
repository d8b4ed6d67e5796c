// All pools at a glance, the troubled ones first.

import { sparkline } from "./chart.js";
import { html } from "./dom.js";
import { eventList } from "./events.js";
import { badge, criticalTime, health } from "./health.js";
import { count, number, sentence, span } from "./show.js";

const MOST_CARDS = 48;
const FEW = 12;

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

/** The pools that get a card, and how many more would match. */
export function chosen(pools, search) {
  const urgency = (pool) => (health(pool).tone === "good" ? 100 + !pool.workers.running : health(pool).rank);
  const matching = pools.filter(({ name }) => name.toLowerCase().includes(search.trim().toLowerCase()));
  const ranked = matching.map((pool) => [urgency(pool), pool]).sort(([a], [b]) => a - b).slice(0, MOST_CARDS);
  // Working pools come before idle ones only in being chosen, so that cards keep their places.
  const order = ([a, one], [b, other]) => Math.min(a, 100) - Math.min(b, 100) || (one.name < other.name ? -1 : 1);
  return { shown: ranked.sort(order).map(([, pool]) => pool), more: matching.length - ranked.length };
}

export function overview({ pools }, past, search) {
  const { shown, more } = chosen(pools, search);
  const total = (of) => (pools.some((pool) => of(pool) != null) ? pools.reduce((sum, pool) => sum + of(pool), 0) : null);
  const series = new Map(Object.entries(past.series ?? {}));
  return [
    html("div.heading", html("div",
      html("h1", headline(pools)),
      html("p.muted", [
        count(total((pool) => pool.workers.running), "worker"),
        `backlog ${number(total((pool) => pool.backlog))}`,
        `${number(total((pool) => pool.arrival_rate))} messages a second`].join(" · "))),
      (pools.length > FEW || search !== "") && html("input", { id: "search", type: "search", placeholder: "Find a pool", "aria-label": "Find a pool", value: search })),
    html("div.pools", shown.map((pool) => card(pool, series.get(pool.name)))),
    more > 0 && html("p.muted", `And ${count(more, "more pool")}: find one by its name.`),
    html("section.card", html("h2", "What happened"), eventList(past.events, true)),
  ];
}
