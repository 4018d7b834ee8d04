// The top of the page, which answers "is it working?".

import { byId, fill, fillTiles, setPill } from "./dom.js";
import * as format from "./format.js";
import { isTraining } from "./states.js";

/** A label, a tone and a sentence. */
function verdictOf(run) {
  const trainers = format.plural(run.trainers, "trainer");
  const lastStep = format.ago(run.last_step_time, run.time);
  switch (run.phase) {
    case "starting":
      return ["Starting", "wait", "The coordinator is loading the model and the data."];
    case "waiting": {
      const missing = Math.max(1, (run.step ? 1 : run.min_peers) - run.trainers);
      const who = format.plural(missing, run.trainers ? "more trainer" : "trainer");
      return [
        "Waiting",
        "wait",
        `The run needs ${who} to ${run.step ? "go on" : "start"}. The command to join is below.`,
      ];
    }
    case "paused":
      return ["Paused", "wait", "The organiser has paused the run. Trainers that stay will go on by themselves."];
    case "restarting":
      return ["Starting", "wait", "The coordinator is starting again. The figures will move on once it is ready."];
    case "disconnected":
      return ["Disconnected", "bad", "The coordinator has stopped, or the network is down."];
    case "overdue":
      return ["Probably finished", "plain", "The run was due to end while this page slept, and no longer answers."];
    case "finished":
      if (run.cachedAt) {
        const sentence = "The run has finished, and its coordinator has exited. These are the final figures.";
        return ["Finished", "good", sentence];
      }
      return [
        "Finished",
        "good",
        `The run has finished, after ${format.plural(run.total_samples, "sample")}. Thank you, everyone.`,
      ];
    case "no_leader":
      return ["No leader", "bad", "The run's leader does not answer. If a standby takes over, this page will say so."];
    case "stopping":
      return ["Stopping", "wait", "This coordinator is stopping. A restart will resume the run."];
    case "watching":
      return [
        "Watching",
        "plain",
        run.step ? "This monitor sees the run's steps, and not its peers." : "No step has been seen yet.",
      ];
  }
  const quiet = run.time - Math.max(run.last_step_time, run.last_idle_time);
  if (run.last_step_time && run.seconds_per_step && quiet > Math.max(60, 5 * run.seconds_per_step)) {
    const usual = format.seconds(run.seconds_per_step);
    return [
      "Slow",
      "wait",
      `The run has ${trainers}, but its last step was ${lastStep}, and one usually takes ${usual}.`,
    ];
  }
  if (!run.step) return ["Training", "good", `The first step is under way, with ${trainers}.`];
  return ["Training", "good", `The run is training, with ${trainers}. Its last step was ${lastStep}.`];
}

/** `meter` is [label, note, share], or null for none. */
function showMeter(id, meter) {
  const box = byId(id);
  box.hidden = !meter;
  if (!meter) return;
  const [label, note, share] = meter;
  fill(box.querySelector("b"), label);
  fill(box.querySelector("span"), note);
  box.querySelector("progress").hidden = share == null;
  box.querySelector("progress").value = share ?? 0;
}

function runMeter(run) {
  const step = `Step ${format.count(run.step)}`;
  if (run.last_step == null) return run.step ? [step, run.leader && "The run has no set end", null] : null;
  const share = run.step / Math.max(1, run.last_step);
  let note = `${Math.floor(100 * share)}%`;
  if (isTraining(run) && run.seconds_left) {
    note += ` · about ${format.duration(run.seconds_left)} to go`;
    if (run.seconds_left < 300 * 86400)
      note += ` · ETA ${format.clock(new Date(Date.now() + 1000 * run.seconds_left))}`;
  }
  return [`${step} of ${format.count(run.last_step)}`, note, share];
}

function stepMeter(run) {
  if (!isTraining(run)) return null;
  if (run.phase === "exchanging") return ["Next step", "exchanging the update", 1];
  const target = run.target_batch_size;
  const hasWindow = run.window_seconds && run.window_left != null;
  const samples = `${format.count(run.round_samples)}${target ? ` of ${format.count(target)}` : ""} samples`;
  const share = Math.max(
    target ? run.round_samples / target : 0,
    hasWindow ? 1 - run.window_left / run.window_seconds : 0,
  );
  return ["Next step", hasWindow ? `${samples} · ${format.duration(run.window_left)} left` : samples, share];
}

/** The loss, or the first score of a task that has no loss. */
function heldOutTile({ held_out_scores: scores }) {
  const [name = "loss"] = scores.loss ? [] : Object.keys(scores);
  const { step, value } = scores[name] ?? {};
  const note = step == null ? "not scored yet" : `at step ${format.count(step)}`;
  return [`Held-out ${format.words(name)}`, format.loss(value), note];
}

function tilesOf(run) {
  const { total_bytes_sent: sent, total_bytes_saved: saved, learning_rate: rate } = run;
  const pace = run.seconds_per_step ? `${format.seconds(run.seconds_per_step)} a step` : null;
  return [
    ["Training loss", format.loss(run.loss), rate == null ? null : `learning rate ${Number(rate.toPrecision(2))}`],
    heldOutTile(run),
    ["Samples a second", format.figure(run.samples_per_second), run.samples_per_second ? pace : null],
    run.phase === "finished"
      ? ["Contributors", format.count(run.contributors), "in the whole run"]
      : [
          "Trainers now",
          format.count(run.trainers),
          run.contributors ? `${format.count(run.contributors)} have helped` : null,
        ],
    [
      "Samples",
      format.compact(run.total_samples),
      [run.total_tokens && `${format.compact(run.total_tokens)} tokens`, run.epoch && `epoch ${run.epoch.toFixed(2)}`]
        .filter(Boolean)
        .join(" · ") || null,
    ],
    [
      "Saved by compression",
      format.bytes(saved),
      sent && saved ? `${format.percent(saved / (sent + saved))} less traffic` : null,
    ],
  ];
}

function bannerOf({ phase, cachedAt }) {
  const since = cachedAt ? `These figures are from ${format.clock(cachedAt)}. ` : "";
  if (phase === "disconnected") return `Cannot reach the coordinator. ${since}This page keeps trying.`;
  return phase === "restarting" || phase === "overdue" ? since : null;
}

/** Says how the run is, and how old the figures are if they are not fresh. */
export function showStatus(run) {
  const [label, tone, sentence] = verdictOf(run);
  const banner = bannerOf(run);
  setPill(byId("phase"), label, tone);
  fill(byId("verdict"), sentence);
  fill(byId("offline"), banner);
  byId("offline").hidden = !banner;
  byId("offline").dataset.tone = tone;
  document.body.classList.toggle("stale", Boolean(banner));
}

export function showHeader(run) {
  const [label] = verdictOf(run);
  const name = run.run_id || "hivetrain";
  const isStepping = run.step && (isTraining(run) || run.phase === "watching");
  document.title = `${name} · ${isStepping ? `step ${format.count(run.step)}` : label}`;
  fill(byId("run-name"), name);
  showStatus(run);
  const role = run.leader === run.coordinator ? [] : ["seen from a standby"];
  const facts = new Set([`${format.compact(run.parameters)} parameters`, run.strategy, run.compression, ...role]);
  facts.delete("none");
  fill(byId("run-facts"), run.leader && [...facts].join(" · "));
  fill(byId("run-data"), run.data && `Data: ${run.data}`);
  fill(byId("version"), `hivetrain ${run.version}`);
}

export function showSummary(run) {
  byId("find").hidden = !run.contributors;
  showMeter("run-meter", runMeter(run));
  showMeter("step-meter", stepMeter(run));
  fillTiles(byId("tiles"), tilesOf(run));
}
