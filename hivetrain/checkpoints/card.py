"""The model card that goes to the Hub with each checkpoint."""

import re
from collections.abc import Collection

import yaml

from hivetrain.checkpoints.header import Progress
from hivetrain.config.base import is_plain

METADATA_KEY = "hivetrain"
# Only a checkpoint that was pushed with this mark is ever deleted.
PRUNABLE_KEY = "hivetrain_may_prune"
_LISTED_CONTRIBUTORS = 100


def card_stamp(progress: Progress) -> dict[str, int | str]:
    """Goes into the card's metadata, so that one request tells which checkpoint a revision holds."""
    return progress.model_dump(include={"lineage", "step", "rollbacks", "commit_hash"})


def model_card(progress: Progress, file_names: Collection[str], is_prunable: bool = False) -> str:
    is_for_transformers = {"config.json", "tokenizer_config.json"} <= set(file_names)
    library = "peft" if "adapter_config.json" in file_names else "transformers" if is_for_transformers else "pytorch"
    metadata: dict[str, object] = {"library_name": library, "tags": ["hivetrain"], METADATA_KEY: card_stamp(progress)}
    metadata |= {PRUNABLE_KEY: True} if is_prunable else {}
    total = sum(progress.contributors.values())
    verified = {peer: record.verified for peer, record in progress.records.items()}
    # Rank by verified samples in a validated run, and give a proven cheat no credit for its earlier work.
    earned = {peer: record.verified for peer, record in progress.records.items() if not record.is_bad}
    credit = earned if verified else progress.contributors
    contributors = (entry for entry in progress.contributors.items() if entry[1] or entry[0] not in verified)
    ranked = sorted(contributors, key=lambda entry: (-credit.get(entry[0], 0), entry[0]))
    loss = "not reported" if progress.loss is None else f"{progress.loss:.4f}"
    lines = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        "",
        f"# {_as_text(progress.run_id)}",
        "",
        "Volunteers trained this model together with hivetrain. Each checkpoint that is kept has a tag, `step-N`.",
        "",
        "| Step | Training loss | Samples | Contributors |",
        "|---:|---:|---:|---:|",
        f"| {progress.step} | {loss} | {total:,} | {len(ranked):,} |",
        "",
        "The loss is the mean since the previous checkpoint.",
        "",
        "## Contributors",
        "",
        "| Peer | Samples | Verified | Share of verified |" if verified else "| Peer | Samples | Share |",
        "|---|---:|---:|" + "---:|" * bool(verified),
    ]
    whole = max(sum(credit.values()), 1)
    for peer, samples in ranked[:_LISTED_CONTRIBUTORS]:
        counts = f"{samples:,} | {verified.get(peer, 0):,}" if verified else f"{samples:,}"
        who = f"{_as_text(progress.names[peer])} ({_as_text(peer)})" if peer in progress.names else _as_text(peer)
        lines.append(f"| {who} | {counts} | {credit.get(peer, 0) / whole:.1%} |")
    if len(ranked) > _LISTED_CONTRIBUTORS:
        lines += ["", f"`checkpoint.json` lists the other {len(ranked) - _LISTED_CONTRIBUTORS:,}."]
    return "\n".join(lines) + "\n"


def _as_text(text: str) -> str:
    """Keep `text` on one line and out of reach of Markdown and HTML."""
    printable = "".join(character if is_plain(character) else " " for character in text)
    return re.sub(r"[^\w ,-]|_", lambda match: f"&#{ord(match[0])};", printable)
