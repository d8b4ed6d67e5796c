// The list of what happened.

import { html } from "./dom.js";
import { moment, seconds, sentence } from "./show.js";

const KINDS = {
  warning: ["warn", "Warning"],
  warning_over: ["plain", "Cleared"],
  alert: ["bad", "Alert"],
  alert_over: ["good", "Over"],
  operator: ["held", "Operator"],
  profile: ["plain", "Profile"],
  settings: ["plain", "Settings"],
  leader: ["plain", "Leader"],
  exit: ["warn", "Exit"],
};

export function look(event) {
  const change = [event.to > event.from ? "up" : "down", `${event.from} → ${event.to}`];
  const [tone, label] = KINDS[event.kind] ?? change;
  return { tone, label, text: sentence(event.reasons.join("; ")) };
}

function row(event, withPool) {
  const { tone, label, text } = look(event);
  const names = (verb, list) => list.length > 0 && `${verb} ${list.join(", ")}`;
  const detail = [names("Started", event.added), names("Drained", event.removed)].filter(Boolean).join(" · ");
  return html("li",
    html("time", { datetime: event.at }, moment(seconds(event.at))),
    html(`span.tag.${tone}`, label),
    html("div", withPool && event.pool && html("b", event.pool), text,
      detail && html("small", { title: detail }, detail)));
}

export function eventList(events, withPool) {
  if (!events?.length) return html("p.empty", events ? "Nothing has happened in this time." : "Not known.");
  return html("ol.events", { tabindex: 0 }, events.toReversed().map((event) => row(event, withPool)));
}
