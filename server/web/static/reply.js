// One reply's card: its text coloured by source, its speed, and its drafts.

import { bar, count, html } from "./dom.js";

const SAMPLED = "sampled";
const SOURCES = new Map([
  [SAMPLED, "sampled"],
  ["lookup", "lookup"],
  ["ngram-mod", "ngram-mod"],
  ["grammar", "grammar"],
  ["prediction", "prediction"],
  ["draft-simple", "draft model"],
  ["draft-mtp", "MTP"],
]);
const nameOf = (source) => SOURCES.get(source) ?? source;

export class Reply {
  text = "";
  /** Tokens a second, once the reply is complete. */
  speed = 0;
  #thoughts = html("pre", { class: "thoughts", "aria-label": "Reasoning" });
  #answer = html("pre", { class: "answer" });
  #figure = html("span", { class: "figure" });
  #footer = html("footer");
  #header;

  constructor(title) {
    this.#header = html("header", {}, html("h3", {}, title), this.#figure);
    this.element = html("article", { class: "reply card" }, this.#header, this.#thoughts, this.#answer, this.#footer);
    this.#show("waiting", "waits for its turn");
  }

  start() {
    this.#show("running", "reading the prompt");
  }

  add(chunk) {
    const choice = chunk.choices?.[0];
    const { content, reasoning_content: thought } = choice?.delta ?? {};
    if (thought) append(this.#thoughts, thought, chunk.source);
    if (content) append(this.#answer, content, chunk.source);
    if (thought || content) this.#show("running", "writing");
    this.text += content ?? "";
    if (choice?.finish_reason === "length") this.#header.after(html("p", { class: "note" }, "Cut off at the token limit."));
    if (chunk.timings) this.#finish(chunk.timings);
  }

  stop() {
    if (this.element.dataset.state !== "done") this.#show("stopped", "stopped");
  }

  fail(message) {
    this.#show("failed", "failed");
    this.#footer.replaceChildren(html("p", { class: "problem", role: "alert" }, message));
  }

  /** Says how this reply did beside the same one without drafts. */
  compareWith(plain) {
    if (!this.speed || !plain.speed) return;
    const gain = this.speed / plain.speed;
    this.#figure.before(html("span", { class: gain > 1 ? "badge gain" : "badge" }, `${gain.toFixed(2)}× the speed`));
    const verdict = this.text === plain.text ? "same text" : "text differs";
    plain.#figure.before(html("span", { class: "badge" }, verdict));
  }

  #show(state, ...figure) {
    this.element.dataset.state = state;
    this.element.setAttribute("aria-busy", state === "running");
    this.#figure.replaceChildren(...figure);
  }

  #finish(timings) {
    this.speed = timings.predicted_per_second;
    this.#show("done", ...(this.speed ? [html("strong", {}, this.speed.toFixed(1)), " tokens/s"] : []));
    const total = timings.predicted_n;
    const shares = Object.entries(timings.drafts ?? {}).map(([source, { drafted, accepted }]) => {
      return { source, tokens: accepted, detail: `${count(accepted)} kept of ${count(drafted)}` };
    });
    const sampled = total - (timings.draft_n_accepted ?? 0);
    shares.push({ source: SAMPLED, tokens: sampled, detail: count(sampled) });
    const keys = shares.map(({ source, detail }) => {
      return html("li", {}, html("i", { "data-source": source }), html("b", {}, nameOf(source)), ` ${detail}`);
    });
    const prompt = `prompt ${count(timings.prompt_n + timings.cache_n)}, ${count(timings.cache_n)} cached`;
    this.#footer.replaceChildren(
      bar(shares.map(({ source, tokens }) => [tokens / total, { "data-source": source }])),
      html("ul", { class: "legend" }, ...keys, html("li", { class: "prompt-count" }, prompt)),
    );
  }
}

/** A run of tokens from one source is one span. */
function append(parent, text, source = SAMPLED) {
  if (parent.lastChild?.dataset.source !== source) {
    parent.append(html("span", { "data-source": source, title: nameOf(source) }));
  }
  parent.lastChild.append(text);
}
