"""Whether the Hugging Face Hub answers, and gives what a run reads from it."""

from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

import requests
from huggingface_hub import HfApi, constants

from hivetrain.config.base import quote
from hivetrain.doctor.findings import Finding

if TYPE_CHECKING:
    from hivetrain.tasks.base import LoadedTask

_SECONDS = 10.0


class Repository(NamedTuple):
    name: str
    revision: str


def check_hub(task: "LoadedTask | None", use_login: bool) -> Finding:
    """Without a task it is not known what a run reads, so trouble is only a warning."""
    needed = None if task is None else _repositories(task)
    if needed == []:
        return Finding("skip", "this run names nothing on the Hub")
    host = urlsplit(constants.ENDPOINT).hostname
    if (trouble := _trouble_with(host)) is not None:
        if needed:
            return Finding("FAIL", f"the run reads {quote(needed[0].name)} from the Hub, and {trouble}")
        return Finding("warn", f"some runs read from the Hub, and {trouble}")
    for repository in needed or ():
        _look_up(repository, use_login)
    return Finding(
        "ok", f"{host} has {' and '.join(quote(each.name) for each in needed)}" if needed else f"{host} answers"
    )


def _repositories(task: "LoadedTask") -> list[Repository]:
    """Return the repositories that a trainer reads. It gets any other pretrained weights from its peers."""
    base = task.job.pretrained
    return [Repository(base.name, base.revision)] if base and task.job.keeps_base and not base.is_folder else []


def _look_up(repository: Repository, use_login: bool) -> None:
    from hivetrain.data.hub import asking_the_hub

    (name, revision), token = repository, None if use_login else False
    with asking_the_hub(name, "if it is gated or private, log in with `hf auth login` and pass --use_hub_login"):
        HfApi().model_info(name, revision=revision, token=token, timeout=_SECONDS)


def _trouble_with(host: str | None) -> str | None:
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set; unset it"
    try:
        with requests.get(constants.ENDPOINT, timeout=_SECONDS, stream=True, allow_redirects=False) as response:
            status = response.status_code
    except requests.exceptions.SSLError:
        return f"the certificate of {host} is not trusted; check the clock, and any proxy's certificate"
    except requests.RequestException:
        return f"{host} does not answer; check the connection, HTTPS_PROXY and HF_ENDPOINT"
    return f"{host} answers with status {status}; try again later" if status == 429 or status >= 500 else None
