// Keeps the page's state in the URL's fragment, so that a link shows the same view, and calls the
// server. `place` is that fragment, parsed.

const token = new URLSearchParams(location.search).get("token");
const REQUEST_MS = 120_000;

let place, placeHash;
readPlace();

function readPlace() {
  placeHash = location.hash;
  place = Object.fromEntries(new URLSearchParams(placeHash.slice(1)));
}

function asQuery(fields) {
  const given = Object.entries(fields).filter(([, value]) => (value ?? "") !== "");
  return new URLSearchParams(given).toString();
}

/** A link to another view, with the rest of the address as it is. */
function linkTo(view, fields = {}) {
  const { view: _, ...rest } = place;
  return `#${asQuery({ view, ...rest, ...fields })}`;
}

/** Changes some of the address. A field that is null is taken out. */
function go(changes, { replace = false } = {}) {
  const hash = `#${asQuery({ ...place, ...changes })}`;
  if (replace) location.replace(hash);
  else location.hash = hash;
  followAddress();
}

class Offline extends Error {}

/** The server's answer. It has a `problem` if there is nothing to show. */
async function ask(what, fields = {}) {
  const address = `${what}?${asQuery({ ...place, ...fields, token })}`;
  let response;
  try {
    response = await fetch(address, { signal: AbortSignal.timeout(REQUEST_MS) });
    if (response.ok) return await response.json();
  } catch {
    throw new Offline("The server can't be reached, so this may be out of date. Trying again…");
  }
  if (response.status === 403) {
    throw new Offline("The server has another token now. Open the address that it printed.");
  }
  if (response.status > 500) throw new Offline("The proxy can't reach the server. Trying again…");
  return { problem: "The server had an error. Its terminal shows more." };
}
