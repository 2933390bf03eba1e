// One reply's card: its text coloured by source, its speed, and its drafts.

import { bar, copy, count, html, setText } from "./dom.js";
import { Prose } from "./prose.js";
import { nameOf, SAMPLED } from "./sources.js";

export const INTERRUPTED = "Interrupted: the page was left before this reply ended.";

export class Reply {
  thoughts = new Prose({ class: "prose thoughts" });
  answer = new Prose({ class: "prose answer" });
  /** How it ended: `{ timings, cut }`, `{ problem, final }`, or `{}` if it was stopped. */
  ending = null;
  #reasoning = html("details", { open: "", hidden: "" }, html("summary", {}, "Reasoning"), this.thoughts.element);
  #figure = html("span", { class: "figure" }, "runs next");
  #footer = html("footer");

  constructor(title) {
    this.title = title;
    const header = html("header", {}, html("h3", {}, title), this.#figure);
    const parts = [header, this.#reasoning, this.answer.element, this.#footer];
    this.element = html("article", { class: "reply card", "data-state": "waiting" }, ...parts);
    this.element.addEventListener("click", ({ target }) => {
      if (target.matches(".as-written")) this.#togglePlain(target);
      if (target.matches(".copy")) copy(target, this.answer.text);
      if (target.matches(".copy-code")) copy(target, target.closest("figure").querySelector("pre").textContent);
    });
  }

  static fromJSON({ title, ending, ...texts }) {
    const reply = new Reply(title);
    for (const [kind, { text, stretches }] of Object.entries(texts)) {
      stretches.forEach(({ source, to }, index) => reply.#write(kind, text.slice(stretches[index - 1]?.to, to), source));
    }
    reply.end(ending ?? { problem: INTERRUPTED });
    return reply;
  }

  toJSON() {
    const saved = ({ text, stretches }) => ({ text, stretches });
    return { title: this.title, ending: this.ending, thoughts: saved(this.thoughts), answer: saved(this.answer) };
  }

  /** The server's first word on a request comes when a slot takes it. */
  start(loaded) {
    this.#show("running", loaded ? "waiting for a slot" : "waiting for the model");
  }

  add({ choices, source = SAMPLED, prompt_progress: progress, timings }) {
    const { delta, finish_reason: reason } = choices?.[0] ?? {};
    if (progress) this.#show("running", `reading the prompt, ${count(progress.processed)} of ${count(progress.total)}`);
    if (delta?.reasoning_content) this.#write("thoughts", delta.reasoning_content, source);
    if (delta?.content) this.#write("answer", delta.content, source);
    if (reason) this.end({ timings, cut: reason === "length" });
  }

  end(ending) {
    if (this.ending) return;
    this.ending = ending;
    const { timings, cut, problem } = ending;
    this.#show(timings ? "done" : problem ? "failed" : "stopped", timings ? "" : problem ? "failed" : "stopped");
    if (timings?.predicted_per_second) {
      this.#figure.append(html("strong", {}, timings.predicted_per_second.toFixed(1)), " tokens/s");
    }
    if (problem) this.#footer.append(html("p", { class: "problem", role: "alert" }, problem));
    if (cut) this.#footer.append(html("p", { class: "note" }, "Cut off at the token limit."));
    const tools = html("span", { class: "tools" });
    if (this.answer.text) {
      tools.append(html("button", { type: "button", class: "quiet as-written", "aria-pressed": false }, "Plain text"));
      tools.append(html("button", { type: "button", class: "quiet copy", "aria-label": "Copy reply" }));
    }
    if (!ending.final) tools.append(html("button", { type: "button", class: "quiet retry" }, "Retry"));
    this.#footer.append(...(timings ? shares(timings) : []), tools);
  }

  addBadge(text, gain = false) {
    this.#figure.before(html("span", { class: gain ? "badge gain" : "badge" }, text));
  }

  /** Markdown takes `2*3*4` and `__init__` for emphasis. */
  #togglePlain(button) {
    const plain = (this.answer.element.hidden = !this.answer.element.hidden);
    button.setAttribute("aria-pressed", plain);
    if (plain) this.answer.element.after(html("div", { class: "plain" }, this.answer.text));
    else this.element.querySelector(".plain").remove();
  }

  #write(kind, text, source) {
    if (kind === "thoughts") this.#reasoning.hidden = false;
    this[kind].add(text, source);
    this.#show("running", kind === "thoughts" ? "thinking" : "writing");
  }

  #show(state, figure) {
    setText(this.#figure, figure);
    if (this.element.dataset.state === state) return;
    this.element.dataset.state = state;
    this.element.setAttribute("aria-busy", state === "running");
  }
}

function shares(timings) {
  const total = timings.predicted_n;
  const parts = Object.entries(timings.drafts ?? {}).map(([source, { drafted, accepted }]) => {
    return { source, tokens: accepted, detail: `${count(accepted)} kept of ${count(drafted)}` };
  });
  const sampled = total - (timings.draft_n_accepted ?? 0);
  parts.push({ source: SAMPLED, tokens: sampled, detail: count(sampled) });
  const keys = parts.map(({ source, detail }) => {
    return html("li", {}, html("i", { "data-source": source }), html("b", {}, nameOf(source)), ` ${detail}`);
  });
  const prompt = `prompt ${count(timings.prompt_n + timings.cache_n)}, ${count(timings.cache_n)} cached`;
  return [
    bar(parts.map(({ source, tokens }) => [tokens / total, { "data-source": source }])),
    html("ul", { class: "legend" }, ...keys),
    html("span", { class: "prompt-count" }, prompt),
  ];
}
