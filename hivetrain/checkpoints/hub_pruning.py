"""Bounds what a run keeps on the Hub, which counts the large files of every old commit against the quota."""

import logging
import re
from collections.abc import Collection

from huggingface_hub import HfApi, RepoFile, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from hivetrain.checkpoints.card import METADATA_KEY, PRUNABLE_KEY
from hivetrain.checkpoints.header import HEADER_FILE, Header

logger = logging.getLogger(__name__)


def checkpoint_files(repo_id: str, revision: str) -> set[str]:
    """Return the names of the files that hivetrain pushed in that commit."""
    response = get_session().get(hf_hub_url(repo_id, HEADER_FILE, revision=revision), headers=build_hf_headers())
    if response.status_code == 404:
        return set()
    hf_raise_for_status(response)
    return set(Header.model_validate_json(response.content).files)


def _worth(commit: str, main: str, places: dict[str, tuple[int, int]]) -> tuple[bool, bool, int, int]:
    """A sort key: the last commit pushed is worth most, and those that a rollback undid least.

    `places` has each commit's rollback count and step.
    """
    rollbacks, step = places[commit]
    is_undone = main in places and step > places[main][1]
    is_undone |= any(later > rollbacks and other_step <= step for later, other_step in places.values())
    return commit == main, not is_undone, rollbacks, step


def prune(api: HfApi, repo_id: str, lineage: str, keep: int, untagged: Collection[str], others: set[str]) -> set[str]:
    """Permanently delete the large files of this run's older checkpoints, except any that another tag or branch has.

    `untagged` are commits that have lost their tags to steps that were made again. `others` collects the commits
    that are not this run's to delete, so that the Hub is asked about each only once. Returns the deleted tags.
    """
    refs, places = api.list_repo_refs(repo_id), {}
    names = {tag.target_commit: tag.name for tag in refs.tags if re.fullmatch(r"step-\d+", tag.name)}
    for commit in {*names, *untagged} - others:
        card = api.model_info(repo_id, revision=commit).card_data
        if card and card.get(PRUNABLE_KEY) and (stamp := card[METADATA_KEY])["lineage"] == lineage:
            places[commit] = stamp["rollbacks"], stamp["step"]
        else:
            others.add(commit)
    main = next(branch.target_commit for branch in refs.branches if branch.name == "main")
    newest = sorted(places.keys() & names.keys(), key=lambda commit: _worth(commit, main, places))[-keep:]
    if not (old := places.keys() - newest):
        return set()
    tags = {names[commit] for commit in old & names.keys()}
    kept = {ref.target_commit for ref in (*refs.branches, *refs.tags) if ref.name not in tags}

    def large_files(commit: str) -> dict[str, str]:
        tree = api.list_repo_tree(repo_id, revision=commit, recursive=True)
        return {file.path: file.lfs.sha256 for file in tree if isinstance(file, RepoFile) and file.lfs}

    spent: set[str] = set()
    for commit in old:
        own = checkpoint_files(repo_id, commit)
        spent.update(digest for path, digest in large_files(commit).items() if path in own)
    spent.difference_update(digest for commit in kept for digest in large_files(commit).values())
    files = [file for file in api.list_lfs_files(repo_id) if file.file_oid in spent]
    # The owner's history is not rewritten. The tags are deleted last, so that the next push retries after a failure.
    api.permanently_delete_lfs_files(repo_id, files, rewrite_history=False)
    for tag in sorted(tags):
        api.delete_tag(repo_id, tag=tag)
        logger.info("Deleted %s from %s, which keeps the newest %d", tag, repo_id, keep)
    return tags
