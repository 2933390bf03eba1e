// The list of earlier chats.

import { deleteChat, listChats } from "./archive.js";
import { byId, html } from "./dom.js";

const dialog = byId("chats-dialog");

/** `open` and `deleted` are given a chat's id. */
export function startEarlier({ open, deleted }) {
  function row({ id, title, at }) {
    const opener = html("button", { type: "button", class: "title", title: new Date(at).toLocaleString() }, title);
    const remover = html("button", { type: "button", class: "quiet", "aria-label": `Delete ${title}` }, "Delete");
    const item = html("li", {}, opener, remover);
    opener.addEventListener("click", () => {
      dialog.close();
      open(id);
    });
    remover.addEventListener("click", async () => {
      if (!confirm(`Delete “${title}” for good?`)) return;
      deleted(id);
      await deleteChat(id);
      item.remove();
    });
    return item;
  }

  byId("chats-open").addEventListener("click", async () => {
    byId("chats").replaceChildren(...(await listChats()).map(row));
    dialog.showModal();
  });
}
