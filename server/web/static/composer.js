// The message that is being written: its text and its images. It outlasts a reload.

import { loadImages, newId, saveImages } from "./archive.js";
import { byId, html } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { server } from "./server.js";
import { forTab } from "./storage.js";

const prompt = byId("prompt");
const picker = byId("files");
const problem = byId("attach-problem");
const tab = forTab.get("tab") ?? newId();
let images = [];

export const thumbnail = ({ name, url }) => html("img", { src: url, alt: name });

export const draft = () => ({ text: prompt.value, images });

export const isEmpty = (message) => !message.text.trim() && !message.images.length;

export function setDraft(message) {
  setText(message.text);
  setImages(message.images);
}

function setText(text) {
  prompt.value = text;
  textChanged();
}

function textChanged() {
  prompt.style.height = "auto";
  if (prompt.value) prompt.style.height = `${prompt.scrollHeight}px`;
  forTab.set("draft", prompt.value);
}

function setImages(list) {
  images = list;
  problem.textContent = "";
  saveImages(tab, images).catch(() => (problem.textContent = images.length ? "These images will not outlast a reload." : ""));
  const items = images.map((image) => {
    const remove = html("button", { type: "button", "aria-label": `Remove ${image.name}` }, "×");
    remove.addEventListener("click", () => setImages(images.filter((each) => each !== image)));
    return html("li", {}, thumbnail(image), remove);
  });
  byId("attached").replaceChildren(...items);
}

function dataUrl(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.addEventListener("loadend", () => resolve(reader.result));
    reader.readAsDataURL(file);
  });
}

async function attach(files) {
  if (!server.vision) {
    problem.textContent = server.props ? "This model does not read images." : "Load a model that reads images first.";
    return;
  }
  const refused = [];
  for (const file of files) {
    const url = file.size && picker.accept.split(",").includes(file.type) && (await dataUrl(file));
    if (url) setImages([...images, { name: file.name, url }]);
    else refused.push(file.name);
  }
  if (refused.length) problem.textContent = `Not a PNG, JPEG, WebP, GIF or BMP image: ${refused.join(", ")}.`;
}

function addExample(example) {
  // An example takes the place of another, but never of what was typed.
  const last = EXAMPLES.find((each) => prompt.value.endsWith(each.prompt));
  const typed = prompt.value.slice(0, prompt.value.length - (last?.prompt.length ?? 0)).trimEnd();
  setText(typed ? `${typed}\n\n${example.prompt}` : example.prompt);
  prompt.focus();
}

/** Resolves once the images of the draft are back. */
export async function startComposer() {
  forTab.set("tab", tab);
  setText(prompt.value || (forTab.get("draft") ?? ""));
  for (const example of EXAMPLES) {
    const button = html("button", { type: "button", class: "chip" }, example.label);
    button.addEventListener("click", () => addExample(example));
    byId("examples").append(button);
  }
  prompt.addEventListener("input", textChanged);
  prompt.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy a picture of the text beside the text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files]);
  });
  // A browser would leave the page to show a dropped file.
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach([...event.dataTransfer.files]);
  });
  byId("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    attach([...picker.files]);
    picker.value = "";
  });
  server.addEventListener("change", () => (byId("attach").hidden = !server.vision));
  const kept = await loadImages(tab);
  setImages([...kept, ...images]);
}
