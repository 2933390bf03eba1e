// The system prompt, the samplers and the two switches.

import { byId } from "./dom.js";
import { server } from "./server.js";
import { forGood, forTab } from "./storage.js";

const dialog = byId("settings-dialog");
const form = byId("settings");
const samplers = [...byId("samplers").querySelectorAll("input")];
const remembered = [byId("system"), byId("compare"), byId("greedy"), ...samplers];
const nameOf = (field) => field.name || field.id;
const propertyOf = (field) => (field.type === "checkbox" ? "checked" : "value");

function remember() {
  for (const storage of [forGood, forTab]) storage.set("settings", typedSettings());
}

export const typedSettings = () => Object.fromEntries(remembered.map((field) => [nameOf(field), field[propertyOf(field)]]));

export function setSettings(typed) {
  for (const field of remembered) field[propertyOf(field)] = typed[nameOf(field)] ?? field[propertyOf(field)];
  forTab.set("settings", typedSettings());
}

function showDefaults() {
  const defaults = server.props?.default_generation_settings?.params ?? {};
  for (const field of samplers.filter(({ name }) => name !== "seed")) {
    const value = field.name === "temperature" && byId("greedy").checked ? 0 : defaults[field.name];
    const unlimited = field.name === "max_tokens" && value < 0;
    field.placeholder = unlimited ? "no limit" : typeof value === "number" ? Number(value.toPrecision(6)) : "";
  }
}

export function startSettings() {
  // A new tab starts as the last one was left, and then goes its own way.
  setSettings(forTab.get("settings") ?? forGood.get("settings") ?? {});
  for (const field of remembered) {
    field.addEventListener("input", () => {
      if (field.name === "temperature" && field.value) byId("greedy").checked = false;
      remember();
      showDefaults();
    });
  }
  server.addEventListener("change", showDefaults);
  byId("settings-open").addEventListener("click", () => dialog.showModal());
  byId("settings-clear").addEventListener("click", () => {
    for (const field of samplers) field.value = "";
    remember();
  });
}

/** Null if a field holds what it cannot take. The dialog then opens and says which. */
export function readSettings() {
  if (!form.checkValidity()) {
    dialog.showModal();
    form.reportValidity();
    return null;
  }
  const sampling = Object.fromEntries(samplers.filter(({ value }) => value).map((f) => [f.name, f.valueAsNumber]));
  if (byId("greedy").checked) sampling.temperature = 0;
  return { system: byId("system").value.trim(), compare: byId("compare").checked, sampling };
}
