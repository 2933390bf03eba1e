// The conversation: sends a message, and with the switch on runs it again without drafts. It outlasts a reload.

import { explain, streamChat } from "./api.js";
import { loadChat, newId, saveChat } from "./archive.js";
import { compare } from "./comparison.js";
import { draft, isEmpty, setDraft, thumbnail } from "./composer.js";
import { byId, html } from "./dom.js";
import { startEarlier } from "./earlier.js";
import { askForKey } from "./key.js";
import { INTERRUPTED, Reply } from "./reply.js";
import { chooseModel, server } from "./server.js";
import { readSettings, setSettings, typedSettings } from "./settings.js";
import { forTab } from "./storage.js";

const ANNOUNCED_CHARACTERS = 2000;
const TITLE_CHARACTERS = 80;
const SAVE_MILLISECONDS = 1000;
const randomNumber = () => crypto.getRandomValues(new Uint32Array(1))[0] >>> 1;
// Drafters remember earlier replies within a salt. A new one keeps a repeated prompt's speed honest.
const newSalt = () => `page-${randomNumber()}`;

const main = document.querySelector("main");
// Each turn is `{ message, replies }`, and has the `facts` of its comparison once that has run.
const newChat = () => ({ id: newId(), turns: [], salt: newSalt() });
let chat = newChat();
let running = null;
let leaving = false;
// Nothing is sent until the chat and the draft are back from storage.
let restored = null;

export function startChat(draftRestored) {
  restored = Promise.all([draftRestored, loadChat(forTab.get("chat") ?? "").then((kept) => kept && show(kept))]);
  startEarlier({ open, deleted: forget });
  addEventListener("beforeunload", () => (leaving = true));
  follow();
  keepFocusAboveDock();
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !document.querySelector("dialog[open]")) running?.abort();
  });
  byId("send").addEventListener("click", (event) => {
    event.preventDefault();
    // The second click of a double click would undo the first.
    if (event.detail > 1) return;
    if (running) running.abort();
    else send();
  });
  byId("turns").addEventListener("click", ({ target, detail }) => target.matches(".retry") && detail < 2 && retry());
  byId("reset").addEventListener("click", async () => {
    await restored;
    show(newChat());
    byId("prompt").focus();
  });
}

async function open(id) {
  const kept = id !== chat.id && (await loadChat(id));
  if (!kept) return;
  show(kept);
  setSettings(kept.settings);
  chooseModel(kept.model);
}

function forget(id) {
  if (id !== chat.id) return;
  chat.deleted = true;
  show(newChat());
}

function show(other) {
  running?.abort();
  chat = other;
  forTab.set("chat", chat.id);
  byId("turns").replaceChildren();
  for (const turn of chat.turns) {
    turn.replies = turn.replies.map(Reply.fromJSON);
    const verdict = showTurn(turn);
    if (turn.facts) verdict.append(...compare(...turn.replies, turn.facts));
  }
}

async function save(own) {
  const title = own.turns[0].message.text.trim().slice(0, TITLE_CHARACTERS) || "An image";
  byId("save-problem").hidden = await saveChat(own, title).then(() => true, () => false);
  if (own === chat) forTab.set("chat", chat.id);
}

async function send() {
  await restored;
  const message = draft();
  const settings = !running && !isEmpty(message) && readSettings();
  if (!settings) return;
  setDraft({ text: "", images: [] });
  run(message, settings);
}

function retry() {
  const settings = !running && readSettings();
  if (!settings) return;
  const turn = chat.turns.pop();
  const element = byId("turns").lastChild;
  element.remove();
  // A refused message was given back, and is now on its way again.
  if (JSON.stringify(draft()) === JSON.stringify(turn.message)) setDraft({ text: "", images: [] });
  // The new salt has the prompt read again, so only a comparison pays for it.
  if (settings.compare) chat.salt = newSalt();
  run(turn.message, settings, turn.replies[0].answer.text ? { turn, element } : null);
  byId("send").focus();
}

function fromUser({ text, images }) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text };
}

function fromModel({ answer, thoughts }) {
  return { role: "assistant", content: answer.text, reasoning_content: thoughts.text || undefined };
}

/** A `replaced` turn comes back unless the new reply is whole, and until then it is the one that is stored. */
async function run(message, { system, sampling, compare: comparing }, replaced = null) {
  const own = Object.assign(chat, { settings: typedSettings(), model: server.model });
  const earlier = own.turns.filter(({ replies }) => replies[0].answer.text);
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...earlier.flatMap((turn) => [fromUser(turn.message), fromModel(turn.replies[0])]),
    fromUser(message),
  ];
  const fields = { model: server.model, messages, cache_salt: own.salt, seed: randomNumber(), ...sampling };
  const titles = comparing ? ["With drafts", "Without drafts"] : [server.model ?? "Reply"];
  const turn = { message, replies: titles.map((title) => new Reply(title)) };
  const [drafted, plain] = turn.replies;
  own.turns.push(turn);
  const verdict = showTurn(turn);

  leaving = false;
  setRunning(new AbortController());
  const keep = () => !replaced && own === chat && save(own);
  const saving = setInterval(keep, SAVE_MILLISECONDS);
  keep();
  // One after the other, or they would share each pass. Drafts go first, so they cannot copy the other reply.
  let error = await fill(drafted, fields, running.signal);
  if (plain && error) plain.end({});
  if (plain && !error) {
    error = await fill(plain, { ...fields, speculative: false }, running.signal);
    const repeats = earlier.some((each) => {
      return each.replies[0].answer.text === drafted.answer.text || JSON.stringify(each.message) === JSON.stringify(message);
    });
    turn.facts = { sameBits: server.props?.engine?.cpu_kernels?.same_bits, repeats };
    verdict.append(...compare(drafted, plain, turn.facts));
  }
  clearInterval(saving);
  if (replaced && !drafted.ending?.timings) {
    own.turns.splice(-1, 1, replaced.turn);
    verdict.parentElement.replaceWith(replaced.element);
    replaced.element.querySelector(".verdict").replaceChildren(`The earlier reply stays. ${drafted.ending?.problem ?? ""}`);
  } else if (error && !drafted.answer.text && own === chat && isEmpty(draft())) {
    setDraft(message);
  }
  if (!own.deleted) await save(own);
  setRunning(null);

  if (!error) byId("announcer").textContent = `Reply: ${drafted.answer.text.slice(0, ANNOUNCED_CHARACTERS)}`;
  if (error?.status === 401) askForKey();
}

function setRunning(controller) {
  running = controller;
  document.body.toggleAttribute("data-running", Boolean(running));
  byId("send").textContent = running ? "Stop" : "Send";
  byId("announcer").textContent = "";
}

/** Returns what ended the reply early, if anything did. */
async function fill(reply, fields, signal) {
  reply.start(Boolean(server.props));
  try {
    for await (const chunk of streamChat(fields, signal)) reply.add(chunk);
    return null;
  } catch (error) {
    // Leaving the page breaks the stream too, which is no fault of the server's.
    reply.end(signal.aborted ? {} : { problem: leaving ? INTERRUPTED : explain(error), final: error.final });
    return error;
  }
}

/** Returns the place for what a comparison has to say. */
function showTurn({ message, replies }) {
  const images = html("ul", { class: "images" }, ...message.images.map((image) => html("li", {}, thumbnail(image))));
  const text = html("div", { class: "message", tabindex: 0, role: "group", "aria-label": "Your message" }, message.text);
  const cards = html("div", { class: "replies" }, ...replies.map((reply) => reply.element));
  const verdict = html("p", { class: "verdict note" });
  byId("turns").append(html("li", {}, images, text, cards, verdict));
  // A long message usually ends with its question.
  text.scrollTop = text.scrollHeight;
  main.scrollIntoView({ block: "end" });
  return verdict;
}

/** Keeps the end of the conversation in view as it grows, unless the reader has scrolled up from it. */
function follow() {
  let before = main.offsetHeight;
  new ResizeObserver(() => {
    const { height, bottom } = main.getBoundingClientRect();
    const hidden = bottom - innerHeight;
    if (hidden > 0 && hidden <= height - before + 4) scrollBy(0, hidden);
    before = height;
  }).observe(main);
}

function keepFocusAboveDock() {
  const dock = document.querySelector(".dock");
  main.addEventListener("focusin", ({ target }) => {
    const hidden = target.getBoundingClientRect().bottom - dock.getBoundingClientRect().top;
    if (hidden > 0 && !dock.contains(target) && target.matches(":focus-visible")) scrollBy(0, hidden);
  });
}
