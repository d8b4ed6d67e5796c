// Talks to queuepace. The token stays in this tab's storage, which no other origin can read.

import { confirmed } from "./dom.js";

const DEADLINE_MS = 5000;

export class Unauthorized extends Error {}

/** Moves the token of a `queuepace dashboard` link out of the address bar. */
export function takeToken() {
  const place = new URLSearchParams(location.hash.slice(1));
  if (!place.has("token")) return;
  sessionStorage.setItem("token", place.get("token"));
  place.delete("token");
  history.replaceState(null, "", `#${place}`);
}

export async function askForToken() {
  const dialog = document.getElementById("login");
  const form = dialog.querySelector("form");
  const given = await confirmed(dialog);
  if (given) sessionStorage.setItem("token", form.token.value.trim());
  form.reset();
  return given;
}

async function request(path, options) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const signal = AbortSignal.timeout(DEADLINE_MS);
  const response = await fetch(`api/v1/${path}`, { headers, signal, ...options });
  if (response.status === 401) throw new Unauthorized();
  if (!response.ok) throw new Error((await response.text()) || response.statusText);
  return response.json();
}

export const get = (path, query = {}) => request(`${path}${path.includes("?") ? "&" : "?"}${new URLSearchParams(query)}`);

/** The name goes in the query, because the browser would resolve `.` and `..` in the path. */
export const ofPool = (pool, part) => `pools/-/${part}?${new URLSearchParams({ pool })}`;

/** Asks for the token until it is right. Gives nothing if the person gives up. */
export async function post(path, body) {
  do {
    try {
      return await request(path, { method: "POST", body: JSON.stringify(body) });
    } catch (error) {
      if (!(error instanceof Unauthorized)) throw error;
    }
  } while (await askForToken());
}
