// Starts the page, and asks for an API key when the server wants one.

import { setKey } from "./api.js";
import { startChat } from "./chat.js";
import { byId } from "./dom.js";
import { refreshStatus, watchStatus } from "./status.js";

const dialog = byId("key-dialog");

function askForKey() {
  if (dialog.open) return;
  byId("key-problem").textContent = "";
  dialog.showModal();
}

async function useKey(event) {
  event.preventDefault();
  const key = byId("key").value.trim();
  // A browser refuses to put other characters in a header.
  if (/[^ -~]/.test(key)) {
    byId("key-problem").textContent = "A key holds only plain ASCII characters.";
    return;
  }
  setKey(key);
  if (await refreshStatus()) dialog.close();
  else byId("key-problem").textContent = "The server does not know this key.";
}

byId("key-open").addEventListener("click", askForKey);
byId("key-cancel").addEventListener("click", () => dialog.close());
byId("key-form").addEventListener("submit", useKey);
dialog.addEventListener("close", () => byId("key-form").reset());
startChat(askForKey);
watchStatus(askForKey);
