// Numbers and times as a person reads them. What is unknown is a dash.

import { html } from "./dom.js";

const known = (show) => (value, ...more) => (value == null ? "–" : show(value, ...more));

export const number = known((value) => {
  if (value >= 1e5) return value.toLocaleString("en", { notation: "compact" });
  return value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : value < 100 ? 1 : 0 });
});

export const span = known((seconds) => {
  if (seconds > 0 && seconds < 1) return `${number(Math.round(seconds * 1e4) / 10)} ms`;
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
});

/** Rounded down, so that 100% means every one. */
export const percent = known((share) => `${Math.floor(share * 1e4 + 1e-9) / 100}%`);

export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** With a capital, and what is between backticks as code. */
export const sentence = (text) =>
  (text.charAt(0).toUpperCase() + text.slice(1)).split(/`([^`]*)`/).map((part, index) => (index % 2 ? html("code", part) : part));

export const seconds = (date) => Date.parse(date) / 1000;

export const day = (at) => new Date(at * 1000).toLocaleDateString("en", { month: "short", day: "numeric" });

export const clock = (at) => new Date(at * 1000).toLocaleTimeString("en-GB");

/** The time of day, and the day too unless it is today. */
export const moment = (at) => (day(at) === day(Date.now() / 1000) ? clock(at) : `${day(at)}, ${clock(at)}`);
