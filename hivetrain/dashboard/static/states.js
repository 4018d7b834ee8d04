// What a peer's state is called, and what it means to the peer's owner.

const STATES = {
  training: ["Training", "good", "Its work is going into the model."],
  joining: ["Joining", "wait", "It is downloading the model, and will start once it has caught up."],
  idle: ["Idle", "wait", "It is in sync, and has sent no work lately. Look at its log."],
  slow: ["Slow", "wait", "It was late for a round, so rounds do not wait for it for now."],
  serving: ["Serving", "plain", "It keeps the run going, and computes no samples."],
  left: ["Left", "plain", "Its samples stay credited, and it can come back with the same command."],
  banned: ["Banned", "bad", "The run takes no more work from it."],
  paused: ["Paused", "wait", "The organiser has paused the run. It will go on by itself."],
  finished: ["Finished", "good", "The run is over, and its samples stay credited."],
};
const ROLES = { coordinator: "Standby", validator: "Validator", auxiliary: "Auxiliary" };

export function stateOf(peer, run) {
  let { state } = peer;
  if (run.phase === "finished" && state !== "banned") state = "finished";
  if (run.phase === "paused" && state === "idle") state = "paused";
  const [label, tone, meaning] = STATES[state];
  const role = peer.state === "serving" && (peer.leads ? "Leader" : ROLES[peer.role]);
  return { label: role || label, tone, meaning };
}

export const isHere = (peer) => peer.state !== "left" && peer.state !== "banned";

export const isTraining = (run) => run.phase === "computing" || run.phase === "exchanging";
