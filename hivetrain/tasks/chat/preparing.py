"""The organiser's side of a chat task. Only this side needs TRL, so it is imported late."""

import dataclasses
import functools
import json
import logging

from hivetrain import extras
from hivetrain.config.base import quote
from hivetrain.config.job import JobSettings
from hivetrain.config.text_files import read_text
from hivetrain.data.prepared import open_prepared
from hivetrain.data.sharding import Reader
from hivetrain.data.tokenizers import TEMPLATE_FILE, TokenizerSpec
from hivetrain.errors import ConfigError
from hivetrain.tasks.chat.rewards import check_columns
from hivetrain.tasks.job import Pretrained
from hivetrain.tasks.model_config import blaming_the_model

logger = logging.getLogger(__name__)


def with_chosen_template(tokenizer: TokenizerSpec, settings: JobSettings) -> TokenizerSpec:
    if settings.chat_template_path is None:
        return tokenizer
    others = {name: content for name, content in tokenizer.files.items() if not name.endswith(".jinja")}
    return dataclasses.replace(
        tokenizer, files=others | {TEMPLATE_FILE: read_text(settings.chat_template_path).encode()}
    )


def check_start(settings: JobSettings, pretrained: Pretrained | None) -> None:
    extras.require("trl", f"founding a run of {settings.task}")
    if settings.task == "dpo" and pretrained is not None and pretrained.adapter is not None:
        raise ConfigError(
            f"dpo's reference model would be the base, without the adapter {quote(pretrained.adapter.name)}; "
            "merge the two with `hivetrain export`, and name the result as --model"
        )


def stopping(tokenizer: TokenizerSpec, generation_config: bytes | None) -> tuple[list[int], bytes]:
    """Return the tokens that end an answer, and the generation config with all of them, so that the model stops."""
    from hivetrain.data.chat_template import ChatTemplate

    with blaming_the_model("the model's generation_config.json is not valid"):
        config = json.loads(generation_config or "{}")
        stated = config.get("eos_token_id")
    tokens = [*(stated if isinstance(stated, list) else [stated]), tokenizer.open().eos_token_id]
    if TEMPLATE_FILE in tokenizer.files:
        tokens.append(ChatTemplate(tokenizer).end_of_turn)
        if tokens[-1] is None:
            logger.warning("The chat template ends an answer with no special token, so the model may not learn to stop")
    stops = list(dict.fromkeys(token for token in tokens if token is not None))
    return stops, json.dumps(config | {"eos_token_id": stops or None}, indent=2).encode()


def reader(settings: JobSettings, tokenizer: TokenizerSpec) -> Reader:
    from hivetrain.data.chat_reader import ChatReader

    if settings.data is None:
        raise ConfigError(f"{settings.task} has no records to train on; pass --data with a file of them")
    if (prepared := open_prepared(settings.data)) is not None:
        raise ConfigError(f"{quote(prepared.folder)} holds prepared text; give {settings.task} the records' own files")
    return ChatReader(settings, tokenizer, functools.partial(check_columns, settings.rewards or ()))
