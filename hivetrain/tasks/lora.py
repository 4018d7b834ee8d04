"""Freezes a pretrained model, and gives it a LoRA adapter to train."""

import importlib.util
import logging
import sys

from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hivetrain import extras
from hivetrain.config.base import quote
from hivetrain.config.post_training import CHAT_TASKS
from hivetrain.errors import ConfigError
from hivetrain.tasks.job import Job, Pretrained
from hivetrain.tasks.model_config import blaming_the_model
from hivetrain.tasks.pretrained import ADAPTER_WEIGHTS, adapter_folder


def require_peft(purpose: str) -> None:
    """peft imports bitsandbytes if that is installed, which on some CPUs would download a kernel from the Hub.

    Training never calls that kernel, so bitsandbytes is imported first, with the downloader hidden from it.
    """
    extras.require("peft", purpose)
    if "bitsandbytes" in sys.modules or importlib.util.find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    downloader, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": downloader} if downloader else {})


def adapted(model: PreTrainedModel, job: Job) -> nn.Module:
    """Wrap the model in a LoRA adapter, or return it as it is if the job asks for none."""
    if job.lora_rank is None or job.pretrained is None:
        return model
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM" if job.task in ("causal_lm", *CHAT_TASKS) else None,
        r=job.lora_rank,
        lora_alpha=job.lora_alpha or 2 * job.lora_rank,  # type: ignore[arg-type]
        lora_dropout=job.lora_dropout,
        target_modules=job.lora_targets or "all-linear",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
    )
    # The adapter's config takes this name, by which its users find the base, and the revision, by which they know it.
    model.name_or_path = job.pretrained.name
    with blaming_the_model("the adapter cannot be added", "check lora_targets"):
        return peft.get_peft_model(model, config, revision=job.pretrained.revision)


def from_adapter(model: PreTrainedModel, job: Job, source: Pretrained) -> nn.Module:
    """A LoRA run goes on training a saved adapter. Any other run merges it into the weights."""
    require_peft("a LoRA adapter")
    import peft

    with blaming_the_model(f"cannot load the adapter {quote(source.name)}", "it needs safetensors weights"):
        folder = adapter_folder(source)
        if job.lora_rank is None:
            return peft.PeftModel.from_pretrained(model, folder).merge_and_unload().requires_grad_()
        wrapped = adapted(model, job)
        saved = load_file(folder / ADAPTER_WEIGHTS)
        if saved.keys() != peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False).keys():
            raise ConfigError(
                f"{quote(source.name)} holds more than a plain LoRA adapter; leave lora_rank out to merge it"
            )
        peft.set_peft_model_state_dict(wrapped, saved)
        return wrapped
