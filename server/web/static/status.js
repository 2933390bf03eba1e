// The live panels: health, the price curve, slots, cache and memory.

import { getStatus } from "./api.js";
import { drawCurve } from "./curve.js";
import { bar, byId, count, html, setText } from "./dom.js";

const POLL_MILLISECONDS = 1000;
const TROUBLES = new Map([
  [401, "Needs a key"],
  [403, "Refused"],
  [503, "Not ready"],
]);
// Polling waits for a key, since each refusal is a line in the server's log.
let locked = false;

function bytes(amount) {
  const [size, unit] = amount >= 2 ** 30 ? [amount / 2 ** 30, "GiB"] : [amount / 2 ** 20, "MiB"];
  return `${size.toLocaleString("en", { maximumFractionDigits: size < 100 ? 1 : 0 })} ${unit}`;
}

function gauge(name, value, fraction, attributes = {}) {
  const meter = fraction === null ? [] : [bar([[fraction, {}]])];
  return html("li", attributes, html("span", {}, ...name), html("span", { class: "value" }, value), ...meter);
}

function slotRow(slot) {
  // A slot that holds another key's prompt shows no more than whether it is busy.
  const state = slot.state ?? (slot.is_processing ? "busy" : "idle");
  const tokens = slot.n_tokens ?? 0;
  const name = [html("b", {}, `${slot.id}`), state];
  return gauge(name, tokens ? `${count(tokens)} tokens` : "", tokens / slot.n_ctx, { "data-state": state });
}

function tierRow(name, tier) {
  if (!tier || tier.limit === 0) return gauge([name], "off", null);
  if (tier.limit === null) return gauge([name], bytes(tier.bytes), null);
  return gauge([name], `${bytes(tier.bytes)} of ${bytes(tier.limit)}`, tier.bytes / tier.limit);
}

function draw({ model, context, prices, slots, queue, cache, memory }) {
  setText(byId("model"), `${model} · ${count(context)} tokens of context`);
  drawCurve(prices);
  setText(byId("queue"), `${queue.waiting} waiting${queue.parked ? `, ${queue.parked} parked` : ""}`);
  byId("slots").replaceChildren(...slots.map(slotRow));
  const { cells_used: used, cells_total: cells } = cache;
  const { process_bytes: resident, total_bytes: installed } = memory;
  byId("stores").replaceChildren(
    gauge(["Context"], `${count(used)} of ${count(cells)} tokens`, used / cells),
    tierRow("RAM cache", cache.ram),
    tierRow("Disk cache", cache.disk),
    ...(cache.checkpoint_bytes ? [gauge(["Checkpoints"], bytes(cache.checkpoint_bytes), null)] : []),
    gauge(["Process"], `${bytes(resident)} of ${bytes(installed)}`, resident / installed),
  );
}

function showHealth(state, text, detail = "") {
  document.body.dataset.health = state;
  byId("health").title = detail;
  setText(byId("health"), text);
}

/** Returns false if the server wants a key that the page does not have. */
export async function refreshStatus() {
  const status = await getStatus().catch((error) => error);
  locked = status.status === 401;
  if (status instanceof Error) {
    showHealth("down", TROUBLES.get(status.status) ?? "Offline", status.message);
  } else {
    draw(status);
    showHealth("live", "Live");
  }
  return !locked;
}

export async function watchStatus(askForKey) {
  for (;;) {
    if (!document.hidden && !locked && !(await refreshStatus())) askForKey();
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}
