// Pause, override and resume.

import { ofPool, post } from "./api.js";
import { confirmed } from "./dom.js";

const WORDS = {
  pause: ["Pause", "No worker is started or stopped. Those that run keep working."],
  scale: ["Override", "The pool is held at this count. Workers that have to go finish their messages first."],
};

/** The body of the request, or nothing if the person thinks better of it. */
async function askForTerms(pool, action) {
  const dialog = document.getElementById("hold");
  const form = dialog.querySelector("form");
  const { workers, length, above } = Object.fromEntries([...form.elements].map((field) => [field.name, field]));
  const [verb, meaning] = WORDS[action];
  const scaling = action === "scale";
  const offer = (field, wanted) => (field.disabled = field.closest("label").hidden = !wanted);
  form.reset();
  form.querySelector("h2").textContent = `${verb} ${pool.name}`;
  form.querySelector("p").textContent = meaning;
  form.querySelector(".primary").textContent = verb;
  above.nextSibling.textContent = `Go above the maximum of ${pool.max}`;
  length.lastElementChild.disabled = scaling;
  workers.value = pool.desired ?? 0;
  workers.oninput = () => offer(above, scaling && workers.valueAsNumber > pool.max);
  workers.oninput();
  offer(workers, scaling);
  if (!(await confirmed(dialog))) return null;
  const count = scaling && { workers: workers.valueAsNumber, above_max: !above.disabled };
  return { for: length.value || null, ...count };
}

export async function act(pool, action) {
  const terms = action === "resume" ? {} : await askForTerms(pool, action);
  if (terms) await post(ofPool(pool.name, action), terms);
}
