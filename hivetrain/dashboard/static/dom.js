// All text reaches the page through here, as text nodes. Nothing is ever parsed as markup.

export const byId = (id) => document.getElementById(id);

export function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.filter((child) => child != null));
  return element;
}

/** Changes only what differs, so that a refresh takes away no focus, selection or click. Keep listeners out of it. */
export function fill(parent, ...children) {
  const wanted = children.filter((child) => child != null).map((child) => (child.nodeType ? child : new Text(child)));
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (!old.isEqualNode(node)) fill(old, ...node.childNodes);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export function setPill(pill, label, tone) {
  fill(pill, label);
  pill.dataset.tone = tone;
}

/** Each tile is [label, figure, note]. */
export function fillTiles(list, tiles) {
  const tile = ([label, figure, note]) =>
    el(
      "div",
      { class: "card" },
      el("dt", {}, label),
      el("dd", { class: "figure" }, figure),
      el("dd", { class: "muted" }, note),
    );
  fill(list, ...tiles.map(tile));
}

/** Buttons of which one is pressed, at first the first. Returns a function that presses another, or none. */
export function choices(group, options, onChoice) {
  const press = (chosen) => buttons.forEach((button) => button.setAttribute("aria-pressed", button === chosen));
  const buttons = Object.entries(options).map(([label, value]) => {
    const onclick = (event) => {
      press(event.currentTarget);
      onChoice(value);
    };
    return el("button", { onclick }, label);
  });
  group.append(...buttons);
  press(buttons[0]);
  return (label) => press(buttons.find((button) => button.textContent === label));
}

// What stands in for anything that the page lacks and cannot ask for now.
export const NOT_LOADED = "This page needs the coordinator to show this.";

const BLANK = /^[\s\p{Default_Ignorable_Code_Point}]*$/u;

/** Isolated, so that a right-to-left name does not reorder its neighbours. */
export const peerName = ({ name, peer, role = "peer" }) =>
  el("bdi", {}, BLANK.test(name ?? "") ? `${role} …${peer.slice(-6)}` : name.trim());

export const peerLink = (peer) => el("a", { href: `#peer/${peer.peer}`, title: peer.peer }, peerName(peer));
