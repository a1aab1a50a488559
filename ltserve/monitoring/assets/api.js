
let apiKey = ""; // never stored: a reload asks again

async function call(path, options = {}) {
  const headers = apiKey ? { authorization: `Bearer ${apiKey}` } : {};
  const reply = await fetch(path, { signal: AbortSignal.timeout(10_000), ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached");
  });
  if (reply.ok) return reply;
  const message = (await reply.json().catch(() => null))?.error?.message ?? `HTTP ${reply.status}`;
  throw Object.assign(new Error(message), { status: reply.status });
}
const get = async (path) => (await call(path)).json();
