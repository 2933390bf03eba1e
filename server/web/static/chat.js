// The conversation: sends a message, and with the switch on runs it again without drafts.

import { ApiError, streamChat } from "./api.js";
import { byId, html } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { Reply } from "./reply.js";

const randomNumber = () => crypto.getRandomValues(new Uint32Array(1))[0] >>> 1;
// Drafters remember earlier replies within a salt. A new one for each chat keeps a repeated prompt's speed honest.
const newChat = () => ({ messages: [], salt: `page-${randomNumber()}` });

const prompt = byId("prompt");
let chat = newChat();
let running = null;

export function startChat(askForKey) {
  for (const example of EXAMPLES) {
    const button = html("button", { type: "button", class: "chip" }, example.label);
    button.addEventListener("click", () => {
      setPrompt(example.prompt);
      prompt.focus();
    });
    byId("examples").append(button);
  }
  prompt.addEventListener("input", fitPrompt);
  prompt.addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) send(askForKey);
  });
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) running.abort();
    else send(askForKey);
  });
  byId("reset").addEventListener("click", () => {
    running?.abort();
    chat = newChat();
    byId("turns").replaceChildren();
    prompt.focus();
  });
}

function setPrompt(text) {
  prompt.value = text;
  fitPrompt();
}

function fitPrompt() {
  prompt.style.height = "auto";
  if (prompt.value) prompt.style.height = `${prompt.scrollHeight}px`;
}

async function send(askForKey) {
  const content = prompt.value;
  if (!content.trim()) return;
  const own = chat;
  const messages = [...own.messages, { role: "user", content }];
  const fields = { messages, cache_salt: own.salt, seed: randomNumber() };
  if (byId("greedy").checked) fields.temperature = 0;
  const drafted = new Reply("With drafts");
  const plain = byId("compare").checked ? new Reply("Without drafts") : null;
  addTurn(content, plain ? [drafted, plain] : [drafted]);
  setPrompt("");

  running = new AbortController();
  byId("send").textContent = "Stop";
  byId("announcer").textContent = "";
  // One after the other, or they would share each pass. Drafts go first, so they cannot copy the other reply.
  let error = await fill(drafted, fields, running.signal);
  if (plain && error) plain.stop();
  if (plain && !error) {
    error = await fill(plain, { ...fields, speculative: false }, running.signal);
    following(() => drafted.compareWith(plain));
  }
  running = null;
  byId("send").textContent = "Send";

  if (drafted.text) own.messages = [...messages, { role: "assistant", content: drafted.text }];
  else if (error && own === chat && !prompt.value) setPrompt(content);
  if (!error) byId("announcer").textContent = `Reply: ${drafted.text}`;
  if (error?.status === 401) askForKey();
}

/** Returns what ended the reply early, if anything did. */
async function fill(reply, fields, signal) {
  reply.start();
  try {
    for await (const chunk of streamChat(fields, signal)) following(() => reply.add(chunk));
    return null;
  } catch (error) {
    if (signal.aborted) reply.stop();
    else following(() => reply.fail(error instanceof ApiError ? error.message : "The server cannot be reached."));
    return error;
  }
}

function addTurn(content, replies) {
  const message = html("pre", { class: "message", tabindex: 0, role: "group", "aria-label": "Your message" }, content);
  const cards = html("div", { class: "replies" }, ...replies.map((reply) => reply.element));
  byId("turns").append(html("li", {}, message, cards));
  // A long message usually ends with its question.
  message.scrollTop = message.scrollHeight;
  byId("composer").scrollIntoView({ block: "nearest" });
}

/** Keeps the end of the conversation in view through a change, unless the reader has scrolled away from it. */
function following(change) {
  const composer = byId("composer");
  const { top, bottom } = composer.getBoundingClientRect();
  change();
  if (top >= 0 && bottom <= innerHeight + 8) composer.scrollIntoView({ block: "nearest" });
}
