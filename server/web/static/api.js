// Requests to the server. Paths are relative, so the page also works behind a proxy's prefix.

import { forTab } from "./storage.js";

const BUSY_MILLISECONDS = 20;
const ADVICE = new Map([
  ["context_length_exceeded", "Shorten the message, or start a new chat: this one stays under Chats."],
  ["unsupported_content", "On this page, choose a model that reads images, or send the message without them."],
]);
let key = forTab.get("key") ?? "";

export class ApiError extends Error {
  constructor(message, status = 0, code = "") {
    super(ADVICE.has(code) ? `${message} ${ADVICE.get(code)}` : message);
    this.status = status;
    // Sending the same again cannot help.
    this.final = ADVICE.has(code);
  }
}

export const explain = (error) => (error instanceof ApiError ? error.message : "The server cannot be reached.");

async function request(path, options, withKey = key) {
  const headers = { ...options.headers, ...(withKey && { Authorization: `Bearer ${withKey}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `The server answered ${response.status}.`, response.status, body?.error?.code);
}

export async function get(path, withKey) {
  const response = await request(path, { signal: AbortSignal.timeout(10_000) }, withKey);
  return response.json();
}

/** The key that is in use stays, unless the server accepts this one. */
export async function useKey(typed) {
  await get("props", typed);
  key = typed;
  forTab.set("key", key);
}

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(fields, signal) {
  const body = { ...fields, stream: true, return_sources: true, return_progress: true };
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let rested = performance.now();
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
    // Reads that are ready at once would otherwise make one long task.
    if (!document.hidden && performance.now() - rested > BUSY_MILLISECONDS) {
      await new Promise((resolve) => setTimeout(resolve));
      rested = performance.now();
    }
  }
  throw new ApiError("The connection closed before the reply ended.");
}
