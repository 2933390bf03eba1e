// The chats that this browser keeps, with their images. Web storage would hold only about 5 MB.

const STORES = ["chats", "titles", "drafts"];
const DRAFT_MILLISECONDS = 24 * 3600 * 1000;

const done = (request, success = "success") =>
  new Promise((resolve, reject) => {
    request.addEventListener(success, () => resolve(request.result));
    for (const failure of ["error", "abort"]) request.addEventListener(failure, () => reject(request.error));
  });

let opened = null;

async function stores(mode) {
  if (!opened) {
    const request = indexedDB.open("forerun", 1);
    request.addEventListener("upgradeneeded", () => STORES.forEach((name) => request.result.createObjectStore(name)));
    opened = done(request);
  }
  const transaction = (await opened).transaction(STORES, mode);
  return { transaction, ...Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])) };
}

/** Rejects if nothing could be changed. `act` must wait for nothing but the stores. */
async function change(act) {
  const open = await stores("readwrite");
  await Promise.all([done(open.transaction, "complete"), act(open)]);
}

// Where storage is blocked, nothing was kept.
const read = (ask) => stores("readonly").then((open) => done(ask(open))).catch(() => undefined);

export const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

export const loadChat = (id) => read(({ chats }) => chats.get(id));

export const listChats = async () => ((await read(({ titles }) => titles.getAll())) ?? []).sort((a, b) => b.at - a.at);

export const deleteChat = (id) => change(({ chats, titles }) => [chats, titles].forEach((store) => store.delete(id)));

/** A chat that another tab has changed meanwhile gets a new id, so that both versions are kept. */
export const saveChat = (chat, title) =>
  change(async ({ chats, titles }) => {
    const known = await done(titles.get(chat.id));
    if (known && known.version !== chat.version) chat.id = newId();
    chat.version = newId();
    chats.put({ ...chat, turns: chat.turns.map((turn) => ({ ...turn, replies: turn.replies.map((r) => r.toJSON()) })) }, chat.id);
    titles.put({ id: chat.id, version: chat.version, title, at: Date.now() }, chat.id);
  });

export const loadImages = async (tab) => (await read(({ drafts }) => drafts.get(tab)))?.images ?? [];

/** Those of a message that is still being written. A closed tab's can never be shown again, so old ones go. */
export const saveImages = (tab, images) =>
  change(async ({ drafts }) => {
    for (const key of await done(drafts.getAllKeys())) {
      if (key === tab || (await done(drafts.get(key))).at < Date.now() - DRAFT_MILLISECONDS) drafts.delete(key);
    }
    if (images.length) drafts.put({ images, at: Date.now() }, tab);
  });
