// The command that volunteers run, and the button that copies it.

import { byId, fill } from "./dom.js";

const REACH = {
  machine: "This address works on the coordinator's machine only.",
  network: "This address works on the coordinator's network only.",
  internet: "Install hivetrain, and run this.",
};

async function copy(code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    return true;
  } catch {
    // A page on plain http from another host has no clipboard object.
    getSelection().selectAllChildren(code);
    return document.execCommand("copy");
  }
}

export function setUpJoin() {
  const button = byId("copy");
  let timer;
  button.addEventListener("click", async () => {
    fill(button, (await copy(byId("join-command"))) ? "Copied" : "Press Ctrl-C");
    clearTimeout(timer);
    timer = setTimeout(() => fill(button, "Copy"), 2500);
  });
}

export function showJoin({ join, phase }) {
  byId("join").hidden = !join || phase === "finished";
  if (!join) return;
  fill(byId("join-command"), join.command);
  fill(byId("join-note"), REACH[join.reach] + (join.needs_invitation ? " Ask the organiser for your TOKEN." : ""));
}
