// Asks the coordinator. Paths are relative, so that the page also works under a proxy's prefix.

const TIMEOUT_MS = 10_000;

export class Unreachable extends Error {}

/** The document, or null if there is no such thing. */
export async function get(path, parameters = {}) {
  const pairs = Object.entries(parameters).flatMap(([name, value]) => [value ?? []].flat().map((each) => [name, each]));
  const url = `api/v1/${path}${pairs.length ? "?" : ""}${new URLSearchParams(pairs)}`;
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.status === 404 && path.startsWith("peers/")) return null;
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    return await response.json();
  } catch (cause) {
    throw new Unreachable(url, { cause });
  }
}
