// A growing text, drawn as Markdown and coloured by source. A drawing touches only the blocks that can still change.

import { html } from "./dom.js";
import { describe } from "./markdown.js";
import { nameOf } from "./sources.js";

const MOST_CHARACTERS_A_DRAWING = 1500;
// The pause after a drawing grows with what it cost, as the model may need the same cores.
const PAUSE = { least: 40, timesCost: 6 };
// A line that is still being written can turn out to belong to the block before it.
const OPEN_BLOCKS = 2;
// The time to parse a paragraph can grow with the square of its marks, so an endless one is cut into several.
const LONGEST_PARAGRAPH = 4000;

export class Prose {
  text = "";
  /** Each stretch of one source, as `{ source, to }`. */
  stretches = [];
  #drawn = 0;
  #settled = 0;
  #open = [];
  #timer = null;

  constructor(attributes) {
    this.element = html("div", attributes);
  }

  add(text, source) {
    this.text += text;
    if (this.stretches.at(-1)?.source !== source) this.stretches.push({ source });
    this.stretches.at(-1).to = this.text.length;
    this.#timer ??= setTimeout(() => this.#draw());
  }

  #draw() {
    if (this.#drawn === this.text.length) {
      this.#timer = null;
      return;
    }
    const started = performance.now();
    this.#drawn = Math.min(this.text.length, this.#drawn + MOST_CHARACTERS_A_DRAWING);
    const blocks = this.#show(this.#drawn);
    const last = blocks.at(-1);
    const start = this.#settled + last?.from;
    const long = last?.node.tag === "p" && this.#drawn - start > LONGEST_PARAGRAPH;
    const cut = long ? start + cutOutsideMarks(this.text.slice(start, this.#drawn)) : start;
    if (cut > start) {
      this.#show(cut);
      [this.#settled, this.#drawn, this.#open] = [cut, cut, []];
    } else if (blocks.length > OPEN_BLOCKS) {
      this.#settled += blocks.at(-OPEN_BLOCKS).from;
      this.#open = this.#open.slice(-OPEN_BLOCKS);
    }
    this.#timer = setTimeout(() => this.#draw(), PAUSE.least + PAUSE.timesCost * (performance.now() - started));
  }

  #show(end) {
    const start = this.#settled;
    const blocks = describe(this.text.slice(start, end), (from, to) => this.#pieces(start + from, start + to));
    const nodes = blocks.map(({ node }) => node);
    patch(this.element, this.#open, nodes);
    this.#open = nodes;
    return blocks;
  }

  #pieces(from, to) {
    let index = 0;
    for (let high = this.stretches.length; index < high; ) {
      const middle = (index + high) >> 1;
      if (this.stretches[middle].to <= from) index = middle + 1;
      else high = middle;
    }
    const pieces = [];
    while (from < to) {
      const stretch = this.stretches[index++];
      pieces.push({ text: this.text.slice(from, Math.min(to, stretch.to)), source: stretch.source });
      from = stretch.to;
    }
    return pieces;
  }
}

/** The place after the last space that is not inside bold text or code, unless such a mark stays open for long. */
function cutOutsideMarks(paragraph) {
  let text = paragraph.slice(0, paragraph.lastIndexOf(" ") + 1);
  const whole = text.length;
  for (const mark of ["**", "__", "~~", "`"]) {
    if (text.split(mark).length % 2 === 0) text = text.slice(0, text.lastIndexOf(" ", text.lastIndexOf(mark)) + 1);
  }
  return text.length > LONGEST_PARAGRAPH / 2 ? text.length : whole;
}

function create(node) {
  if (!node.tag) return html("span", { "data-source": node.source, title: nameOf(node.source) }, node.text);
  const element = html(node.tag, node.attributes);
  patch(element, [], node.children);
  return element;
}

/** Changes only what differs, which also keeps a reader's selection. A node remembers its element. */
function patch(parent, before, after) {
  after.forEach((node, index) => {
    const old = before[index];
    if (!old || old.tag !== node.tag || old.source !== node.source || !sameAttributes(old, node)) {
      node.element = create(node);
      if (old) old.element.replaceWith(node.element);
      else parent.append(node.element);
      return;
    }
    node.element = old.element;
    if (node.tag) patch(node.element, old.children, node.children);
    else if (old.text !== node.text) node.element.firstChild.data = node.text;
  });
  for (const old of before.slice(after.length)) old.element.remove();
}

function sameAttributes({ attributes: old = {} }, { attributes: now = {} }) {
  return Object.keys({ ...old, ...now }).every((name) => old[name] === now[name]);
}
