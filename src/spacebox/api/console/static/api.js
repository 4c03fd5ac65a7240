// Requests to the server. The token names the session, and is of no use without the cookie.

export const TOKEN = "spacebox.session";
const TIMEOUT_MS = 60_000;

export class ApiError extends Error {
  constructor(status, message, retryAfter = 0) {
    super(message);
    this.status = status;
    this.retryAfter = retryAfter;
  }
}

export const hasSession = () => localStorage.getItem(TOKEN) !== null;

export async function signIn(key) {
  const { token } = await call("POST", "/session", { body: { key } });
  localStorage.setItem(TOKEN, token);
}

export async function signOut() {
  await call("DELETE", "/session");
  forgetSession();
}

function forgetSession() {
  localStorage.removeItem(TOKEN);
  dispatchEvent(new Event("signedout"));
}

export async function request(method, path, { body, headers, signal } = {}) {
  const token = localStorage.getItem(TOKEN);
  let response;
  try {
    response = await fetch(`/console/api${path}`, {
      method,
      signal,
      body: body && JSON.stringify(body),
      headers: { "x-console-token": token ?? "", "content-type": "application/json", ...headers },
    });
  } catch (error) {
    throw error.name === "AbortError" ? error : new ApiError(0, "the server does not answer");
  }
  if (response.ok) return response;
  if (response.status === 401 && token && token === localStorage.getItem(TOKEN)) forgetSession();
  const { message = `the server said ${response.status}` } = await response
    .json()
    .catch(() => ({}));
  throw new ApiError(response.status, message, Number(response.headers.get("retry-after")));
}

export async function call(method, path, options = {}) {
  const signals = [AbortSignal.timeout(TIMEOUT_MS), options.signal].filter(Boolean);
  const response = await request(method, path, { ...options, signal: AbortSignal.any(signals) });
  return response.status === 204 ? null : response.json();
}

export const get = (path, signal) => call("GET", path, { signal });

/** Every page of a collection. */
export async function getAll(path, signal) {
  const items = [];
  for (let cursor = ""; cursor !== null;) {
    const page = await get(`${path}?${new URLSearchParams({ limit: 1000, cursor })}`, signal);
    items.push(...page.data);
    cursor = page.next_cursor;
  }
  return items;
}

/** Asks for an operation, and waits for its outcome. */
export async function operate(method, path, body, moreHeaders = {}) {
  const headers = { prefer: "wait=20", ...moreHeaders };
  let { operation, operation_id: id } = await call(method, path, { body, headers });
  while (!operation?.completed_at) {
    operation = await call("GET", `/v1/operations/${id}`, { headers });
  }
  if (operation.terminal_error) throw new ApiError(409, operation.terminal_error.message);
}
