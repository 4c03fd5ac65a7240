// Keeps a page up to date. A browser has six connections for all its tabs, so state is polled, a
// page has one stream at most, and a tab that is hidden does neither.

import { ApiError, request } from "./api.js";
import { reportPollError } from "./parts/notices.js";

const RETRY_SECONDS = 1;

/** Resolves at the first of: the time, the signal, and `target`'s event. */
function pause(seconds, signal, target, event) {
  return new Promise((resolve) => {
    const done = new AbortController();
    const timer = seconds < Infinity && setTimeout(finish, seconds * 1000);
    function finish() {
      clearTimeout(timer);
      done.abort();
      resolve();
    }
    if (signal.aborted) return finish();
    signal.addEventListener("abort", finish, { signal: done.signal });
    target?.addEventListener(event, finish, { signal: done.signal });
  });
}

async function waitUntilVisible(signal) {
  while (document.hidden && !signal.aborted) {
    await pause(Infinity, signal, document, "visibilitychange");
  }
  return !signal.aborted;
}

/** Calls `update` every so often until `signal`. Returns a way to have it called at once. */
export function poll(seconds, signal, update) {
  const refreshes = new EventTarget();
  let refreshRequested = false;
  signal.addEventListener("abort", () => reportPollError(refreshes, null));
  (async () => {
    while (await waitUntilVisible(signal)) {
      refreshRequested = false;
      try {
        await update();
        reportPollError(refreshes, null);
      } catch (error) {
        if (signal.aborted) return;
        if (!(error instanceof ApiError)) reportError(error);
        reportPollError(refreshes, error.message);
        // Leave most of a rate limit to the organization's programs.
        if (error.status === 429) await pause(5 * (error.retryAfter || 1), signal);
      }
      if (!refreshRequested) await pause(seconds, signal, refreshes, "refresh");
    }
  })();
  return () => {
    refreshRequested = true;
    refreshes.dispatchEvent(new Event("refresh"));
  };
}

/** Follows server-sent events, across breaks, until `signal` or until `onEvent` returns true. */
export async function follow(path, signal, onEvent, onRefusal) {
  const headers = { accept: "text/event-stream" };
  while (await waitUntilVisible(signal)) {
    const attempt = new AbortController();
    let wait = RETRY_SECONDS;
    document.addEventListener("visibilitychange", () => attempt.abort(), {
      signal: attempt.signal,
    });
    try {
      const either = AbortSignal.any([signal, attempt.signal]);
      for await (const { id, data } of events(
        await request("GET", path, { headers, signal: either }),
      )) {
        if (id) headers["last-event-id"] = id;
        if (signal.aborted || onEvent(JSON.parse(data))) return;
      }
    } catch (error) {
      if ([400, 401, 403, 404, 410].includes(error.status)) return onRefusal(error);
      wait = error.retryAfter || wait;
    } finally {
      attempt.abort();
    }
    await pause(wait, signal);
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done;) {
    const blocks = (unfinished + piece.value).split("\n\n");
    unfinished = blocks.pop();
    for (const block of blocks) {
      const event = {};
      for (const line of block.split("\n")) {
        const colon = line.indexOf(": ");
        event[line.slice(0, colon)] = line.slice(colon + 2);
      }
      if (event.data) yield event;
    }
  }
}
