"""Writes a new run's manifest, or checks a resumed one's against what is stored."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from hivetrain.config.compatibility import IN_USE
from hivetrain.config.run import RunSettings
from hivetrain.config.trust import COORDINATOR
from hivetrain.errors import ConfigError, MismatchError
from hivetrain.protocol.manifest import FileRef, Manifest
from hivetrain.replica.replica import Replica
from hivetrain.transport.libp2p.daemon import is_loopback

logger = logging.getLogger(__name__)

# These settings cannot change when a run is resumed. Members adopt a change to any other.
_FIXED_SETTINGS = ("run_id", "strategy", "compression", "outer_optimizer", "fragments", "top_k", "slice_fraction")
# The labels of files that decide what is trained, beside the data set. Others may change with a library's release.
_TRAINING_FILE = re.compile("tokenizer|data|base-|images")
_DEFENSIVE = ("median", "centered")


def with_defaults(
    settings: RunSettings, stored: RunSettings | None, trains: bool, can_validate: bool = False
) -> RunSettings:
    """Fill in the defaults. A restart that omits a restriction or a defence keeps it, rather than open the run."""
    given, changes = settings.model_fields_set, settings.defaults_for_strangers
    if stored is not None:
        defences = {
            "max_peer_weight": bool(stored.max_peer_weight),
            "clipping": stored.clipping in _DEFENSIVE,
            "validators": stored.is_validated,
            "reducers": stored.reducers == "trusted",
            "trusted_peers": bool(stored.trusted_peers),
            "min_stake": bool(stored.min_stake),
        }
        changes |= {name: getattr(stored, name) for name, was_on in defences.items() if was_on and name not in given}
    before = stored.admission if stored else None
    if stored is not None and stored.netuid not in (None, settings.netuid):
        raise ConfigError(f"this run is on a Bittensor subnet; pass --netuid {stored.netuid} and the wallet's flags")
    if settings.netuid is not None:
        changes["admission"] = "metagraph"
    elif "admission" not in given and stored is not None and before in ("listed", "invite"):
        changes |= {"admission": before, "allowed_peers": settings.allowed_peers or stored.allowed_peers}
    elif "admission" not in given and settings.allowed_peers:
        changes["admission"] = "listed"
    elif "admission" not in given and before == "open":
        logger.warning("This run was open until now. Give everyone the new join line, or pass --admission open")
    is_open = settings.is_public
    if is_open and stored is not None and not stored.is_public:
        setting = "netuid" if settings.netuid else "admission"
        logger.warning("This run was closed until now; if it should stay so, stop, and leave %s out", setting)
    if is_open and can_validate and "validators" not in given:
        changes.setdefault("validators", [COORDINATOR])
    if is_open and settings.standbys == ["all"]:
        raise ConfigError("in an open run, `standbys: all` would let any stranger lead; name the standbys by their ids")
    if settings.standbys is None:
        admission = changes.get("admission", settings.admission)
        default = ["all" if not is_open and (trains or admission == "invite") else "none"]
        # Drop a stored `standbys: all` if it may date from when everyone was invited, or if the run is now open.
        lapses = stored is not None and stored.standbys == ["all"] and (is_open or before == "invite")
        changes["standbys"] = default if stored is None or lapses else stored.standbys
    return settings.model_copy(update=changes)


def say_who_may_join(settings: RunSettings, listen_maddrs: list[str]) -> None:
    if settings.netuid is not None:
        logger.info(
            "This run is public: any hotkey of subnet %d can join, and read its model and data", settings.netuid
        )
    elif settings.admission == "open":
        logger.log(
            logging.INFO if all(map(is_loopback, listen_maddrs)) else logging.WARNING,
            "This run is open: anyone who reaches its port can join it, and read its model and data",
        )
    else:
        logger.info("This run is private: its address has a secret, so give it only to those who may join")


def draft_manifest(
    genesis: bytes,
    founder: str,
    replica: Replica,
    settings: RunSettings,
    job: dict[str, Any],
    files: dict[str, FileRef],
    durable: bool,
) -> Manifest:
    manifest = Manifest(
        genesis=genesis.hex(),
        founder=founder,
        settings=settings,
        blueprint=replica.blueprint(),
        job=job,
        files=files,
        durable=durable,
    )
    # Round-trip the manifest, so that the founder sees exactly what the members will read.
    return Manifest.from_bytes(manifest.to_bytes())


def resume_manifest(draft: Manifest, stored: Manifest, where: str) -> Manifest:
    if (difference := next(_differences(draft, stored), None)) is not None:
        raise MismatchError(f"cannot resume the run in {where}: {difference}; change it back, or use a new folder")
    return draft.model_copy(update={"genesis": stored.genesis, "revision": stored.revision + 1})


def _differences(draft: Manifest, stored: Manifest) -> Iterator[str]:
    if draft.founder != stored.founder:
        yield f"this peer's identity is {draft.founder}, and the run was founded by {stored.founder}"
    for name in _FIXED_SETTINGS:
        yield from changes_between(name, getattr(draft.settings, name), getattr(stored.settings, name))
    # A later version of the job may spell the same model out differently. The blueprint still has to match.
    respelt = ("version", "model", "special_tokens") if draft.job.get("version") != stored.job.get("version") else ()
    yield from changes_between("", {key: draft.job[key] for key in draft.job.keys() - {*respelt, IN_USE}}, stored.job)
    if (now := draft.job.get("task_options")) != (before := stored.job.get("task_options")):
        yield f"task_options is {now!r} here and {before!r} in the run"
    # A run that did not deal its samples has its data in an earlier form, which is prepared again.
    if stored.dataset is not None and (draft.dataset and draft.dataset.id) != stored.dataset.id:
        yield "the data is not what the run began with"
    elif draft.dataset and stored.dataset and draft.dataset.held_out != stored.dataset.held_out:
        yield "the text to evaluate on is not what the run began with, so the scores could not be compared"
    for name in sorted(filter(_TRAINING_FILE.match, draft.files.keys() | stored.files.keys())):
        if draft.files.get(name) != stored.files.get(name):
            yield f"the file {name} is not the one that the run began with"
    if (difference := draft.blueprint.first_difference(stored.blueprint)) is not None:
        yield difference


def changes_between(path: str, now: Any, before: Any) -> Iterator[str]:
    if isinstance(now, dict) and isinstance(before, dict):
        # A key that only one side has comes from another release of hivetrain or transformers.
        for key in sorted(now.keys() & before.keys()):
            yield from changes_between(f"{path}.{key}".lstrip("."), now[key], before[key])
    elif now != before:
        yield f"{path} is {now!r} here and {before!r} in the run"
