// Follows the server: whether it answers, which models it has, and what the chosen one can do.

import { get } from "./api.js";
import { byId, count, html, setText } from "./dom.js";
import { drawPanels } from "./status.js";
import { forGood, forTab } from "./storage.js";

// Each refusal is a line in the server's log, so a page with no key asks less often.
const POLL_MILLISECONDS = { open: 1000, locked: 5000 };
const TROUBLES = new Map([
  [401, "Needs a key"],
  [403, "Refused"],
  [503, "Not ready"],
]);

const choice = byId("models");
// The root's `/props`. It is read again after any trouble, as another server may have taken the port.
let root = null;
let refreshes = 0;

/** Fires `change` after each look. `model` is set only behind a router, and `props` only once the model is loaded. */
export const server = Object.assign(new EventTarget(), { model: undefined, props: null, vision: false, locked: false });

// On a narrow screen, the owner would push the size and the quant out of sight.
const withoutOwner = (name) => name.replace(/^[\w.-]+\/(?=[\w.:-]+$)/, "");

function listModels(models) {
  const names = models.map(({ id }) => id);
  if (names.join("\n") === [...choice.options].map(({ value }) => value).join("\n")) return;
  const loaded = models.find(({ status }) => status?.value === "loaded");
  const wanted = [choice.value, forTab.get("model"), forGood.get("model"), loaded?.id, names[0]].find((name) => names.includes(name));
  const label = (name) => (names.filter((other) => withoutOwner(other) === withoutOwner(name)).length > 1 ? name : withoutOwner(name));
  choice.replaceChildren(...names.map((name) => html("option", { value: name }, label(name))));
  choice.value = wanted;
  forTab.set("model", wanted);
}

/** Does nothing if the server has no such model. */
export function chooseModel(name) {
  if (![...choice.options].some(({ value }) => value === name)) return;
  choice.value = name;
  Object.assign(server, { model: name, props: null });
  for (const storage of [forGood, forTab]) storage.set("model", name);
  refresh();
}

async function look() {
  root ??= await get("props");
  if (root.role !== "router") return { model: undefined, props: root, status: await get("status") };
  const { data: models } = await get("v1/models");
  listModels(models);
  const entry = models.find(({ id }) => id === choice.value);
  const known = { model: entry?.id, entry, props: null };
  if (entry?.status?.value !== "loaded") return known;
  // Looking at a model must not load it, which could push out one that is in use.
  const query = new URLSearchParams({ model: entry.id, autoload: false });
  const props = (server.model === entry.id && server.props) || (await get(`props?${query}`));
  return { ...known, props, status: await get(`status?${query}`) };
}

function whyNoFigures({ model, entry, status }) {
  if (status) return status.slots.length ? "" : "This model only embeds or ranks texts, so it cannot chat here.";
  if (!model) return "The server has no models.";
  if (entry.status?.value === "loading") return "This model is loading.";
  return entry.status?.failed ? "This model has failed, and the log says why." : "This model loads with your next message.";
}

function show(seen) {
  const { model, entry, props, status } = seen;
  const vision = props?.modalities?.vision ?? entry?.architecture?.input_modalities?.includes("image") ?? false;
  Object.assign(server, { model, props, vision });
  choice.hidden = !model;
  const note = whyNoFigures(seen);
  setText(byId("unloaded"), note);
  byId("unloaded").parentElement.toggleAttribute("data-unloaded", Boolean(note));
  const name = model ? "" : `${withoutOwner(status?.model ?? "")} · `;
  setText(byId("model"), status ? `${name}${count(status.context)} tokens of context` : "");
  if (!note) drawPanels(status);
}

export async function refresh() {
  const own = ++refreshes;
  const seen = await look().catch((error) => error);
  // A later look may have been for another model or key.
  if (own !== refreshes) return;
  const failed = seen instanceof Error;
  if (failed) root = null;
  else show(seen);
  server.locked = failed && seen.status === 401;
  document.body.dataset.health = failed ? "down" : "live";
  byId("health").title = failed ? seen.message : "";
  setText(byId("health"), failed ? (TROUBLES.get(seen.status) ?? (seen.status ? "Failing" : "Offline")) : "Live");
  server.dispatchEvent(new Event("change"));
}

export async function watchServer() {
  choice.addEventListener("change", () => chooseModel(choice.value));
  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS[server.locked ? "locked" : "open"]));
  }
}
