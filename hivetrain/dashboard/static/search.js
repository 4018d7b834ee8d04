// Searches and sorts peers as the coordinator does, for when it cannot be asked.

const STATES_IN_ORDER = ["training", "slow", "idle", "joining", "serving", "left", "banned"];

const folded = (text) =>
  text
    .normalize("NFKC")
    .replace(/\p{Default_Ignorable_Code_Point}/gu, "")
    .toLowerCase()
    .trim();

/** Part of a name, id or hotkey finds a peer, and so does an id as it is shown, such as "trainer …a1B2c3". */
function matches(search, { name, peer, hotkey }) {
  const wanted = folded(search);
  const isShortenedId = wanted.includes("...") && peer.toLowerCase().endsWith(wanted.split("...").at(-1).trim());
  return isShortenedId || folded(name).includes(wanted) || [peer, hotkey].some((id) => id?.includes(search.trim()));
}

/** Names go from A, the busiest state comes first, and numbers go from the largest. Unknown values come last. */
function placeOf(peer, sort) {
  if (sort === "name") return [!peer.name, peer.name.toLowerCase()];
  if (sort === "state") return [false, STATES_IN_ORDER.indexOf(peer.state)];
  return [peer[sort] == null, -peer[sort]];
}

const compare = (one, other) => (one > other) - (one < other);

export function searchPeers(peers, { search, sort, reverse, offset, limit }) {
  const found = peers.filter((peer) => matches(search, peer));
  found.sort((one, other) => {
    const [first, second] = [placeOf(one, sort), placeOf(other, sort)];
    const order = compare(first[0], second[0]) || compare(first[1], second[1]);
    return (reverse ? -order : order) || other.samples - one.samples || compare(one.peer, other.peer);
  });
  return { total: peers.length, matching: found.length, peers: found.slice(offset, offset + limit) };
}
