// Keeps the page in step with queuepace and with the address bar.

import { Unauthorized, askForToken, get, ofPool, takeToken } from "./api.js";
import { act } from "./control.js";
import { html, update } from "./dom.js";
import { health } from "./health.js";
import { chosen, overview } from "./overview.js";
import { MOST_EVENTS, RANGES, poolPage } from "./pool.js";
import { moment, sentence } from "./show.js";

const POLL_MS = 1000;
const STALE_MS = 4000;
const view = document.getElementById("view");

// `past` is the history for the place that `past.of` names.
const state = { status: null, heard: Date.now(), locked: false, past: {}, pointer: null, refusal: null, search: "" };

function place() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const pools = state.status?.pools ?? [];
  const pool = pools.length === 1 ? pools[0] : pools.find(({ name }) => name === asked.get("pool"));
  const range = RANGES.includes(asked.get("range")) ? asked.get("range") : RANGES[0];
  return { pool, range, key: JSON.stringify([pool?.name, range, state.search]) };
}

async function loadPast() {
  const { pool, range, key } = place();
  const patience = pool && RANGES.indexOf(range) < 3 ? 0 : 5000;
  if (state.past.of === key && Date.now() - state.past.at < patience) return;
  const requests = pool
    ? [get(ofPool(pool.name, "series"), { since: range }), get("history", { pool: pool.name, since: range, limit: MOST_EVENTS })]
    : [get("overview", chosen(state.status.pools, state.search).shown.map(({ name }) => ["pool", name])), get("history", { limit: 30 })];
  const past = await Promise.all(requests).then(
    ([series, { events }]) => ({ series, events }),
    (error) => ({ problem: error.message }));
  if (place().key === key) state.past = { ...past, of: key, at: Date.now() };
}

async function refresh() {
  try {
    Object.assign(state, { status: await get("pools"), heard: Date.now(), locked: false });
    await loadPast();
  } catch (error) {
    state.locked = error instanceof Unauthorized;
  }
  render();
}

function banners(stale) {
  const { status, locked, refusal, heard } = state;
  const note = (tone, ...parts) => html(`p.note.${tone}`, parts);
  const since = status ? ` What you see is from ${moment(heard / 1000)}.` : "";
  return [
    locked && note("held", "This queuepace needs its token. ", html("button", { "data-action": "login" }, "Enter it")),
    stale && !locked && note("bad", `queuepace does not answer.${since}`),
    refusal && note("bad", `Nothing was changed: ${refusal}`),
    status?.dry_run && note("held", "This is a dry run: no worker is started or stopped."),
    status?.role === "standby" && note("held", "This instance stands by. The leader acts, and keeps the history."),
    status?.warnings.map((text) => note("warn", sentence(text))),
    status?.removed.map((name) => note("held", `Pool ${name} was removed, and its workers are being drained.`)),
  ];
}

function render() {
  const { status, pointer } = state;
  const { pool, range, key } = place();
  const stale = Date.now() - state.heard > STALE_MS;
  const [tone, label] = state.locked ? ["held", "Locked"] : stale ? ["bad", "Stale"] : ["good", "Live"];
  update(document.getElementById("link"), html(`span.badge.${tone}`, label));
  update(document.getElementById("banners"), banners(stale));
  view.classList.toggle("stale", stale);
  if (!status) return;
  const troubled = status.pools.filter((each) => health(each).troubled).length;
  document.title = `${stale ? "(stale) " : troubled ? `(${troubled}) ` : ""}${pool?.name ?? status.project} · queuepace`;
  update(document.getElementById("crumbs"), html("a", { href: "#" }, status.project), pool && html("span", pool.name));
  const past = state.past.of === key ? state.past : {};
  const width = view.querySelector(".chart")?.clientWidth ?? view.clientWidth - 80;
  update(view, pool ? poolPage(pool, status, past, { range, width, pointer }) : overview(status, past, state.search));
}

function point(event) {
  const box = event.target.closest(".chart")?.getBoundingClientRect();
  const pointer = box ? Math.round(event.clientX - box.left) : null;
  if (pointer === state.pointer) return;
  state.pointer = pointer;
  view.style.setProperty("--pointer", `${pointer}px`);
  render();
}

document.addEventListener("click", async ({ target }) => {
  const { action } = target.dataset;
  if (!action) return;
  state.refusal = null;
  await (action === "login" ? askForToken() : act(place().pool, action)).catch((error) => (state.refusal = error.message));
  refresh();
});
document.addEventListener("input", async ({ target }) => {
  if (target.id !== "search") return;
  state.search = target.value;
  render();
  await loadPast();
  render();
});
document.addEventListener("pointermove", point);
document.addEventListener("pointerdown", point);
document.addEventListener("visibilitychange", refresh);
addEventListener("resize", render);
addEventListener("hashchange", () => {
  takeToken();
  state.refusal = null;
  refresh();
});

takeToken();
// Apart from the polling, so that a request that hangs shows as stale too.
setInterval(() => document.hidden || render(), POLL_MS);
for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, document.hidden ? 3 * POLL_MS : POLL_MS));
}
