// The command that volunteers run, and the button that copies it.

import { byId, fill } from "./dom.js";

const REACH = {
  machine: "This address works on the coordinator's machine only.",
  network: "This address works on the coordinator's network only.",
  internet: "Install hivetrain, and run this.",
};

// The page is given this in place of the address's secret, since strangers may be able to open it.
const PLACEHOLDER = "/secret/SECRET";

function noteOf({ command, reach, needs_invitation: needsInvitation }) {
  const token = needsInvitation ? " Ask the organiser for your TOKEN." : "";
  if (!command.includes(PLACEHOLDER)) return REACH[reach] + token;
  const where = reach === "internet" ? "" : `${REACH[reach]} `;
  return `${where}The organiser gives out the whole line, with its SECRET.${token}`;
}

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
  byId("join").hidden = !join || phase === "finished" || phase === "overdue";
  if (!join) return;
  fill(byId("join-command"), join.command);
  fill(byId("join-note"), noteOf(join));
}
