// What a peer's state is called, and what it means to the peer's owner.

const STATES = {
  training: ["Training", "good", "Its work is going into the model."],
  joining: ["Joining", "wait", "It is downloading the model, and will start once it has caught up."],
  idle: ["Idle", "wait", "It is in sync, and has sent no work lately. Unless the run is paused, look at its log."],
  slow: ["Slow", "wait", "It was late for a round, so rounds do not wait for it for now."],
  serving: ["Serving", "plain", "It keeps the run going, and computes no samples."],
  left: ["Left", "plain", "Its samples stay credited, and it can come back with the same command."],
  banned: ["Banned", "bad", "The run takes no more work from it."],
};
const ROLES = { coordinator: "Standby", validator: "Validator", auxiliary: "Auxiliary" };

export function stateOf(peer) {
  const [label, tone, meaning] = STATES[peer.state];
  const role = peer.state === "serving" && (peer.leads ? "Leader" : ROLES[peer.role]);
  return { label: role || label, tone, meaning };
}

export const isHere = (peer) => peer.state !== "left" && peer.state !== "banned";
