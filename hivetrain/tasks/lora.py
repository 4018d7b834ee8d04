"""Freezes a pretrained model, and gives it a LoRA adapter to train."""

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hivetrain.tasks.job import Job
from hivetrain.tasks.model_config import blaming_the_model


def adapted(model: PreTrainedModel, job: Job) -> nn.Module:
    """The model itself, if the job asks for no adapter."""
    if job.lora_rank is None or job.pretrained is None:
        return model
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM" if job.task == "causal_lm" else None,
        r=job.lora_rank,
        lora_alpha=job.lora_alpha or 2 * job.lora_rank,  # type: ignore[arg-type]
        lora_dropout=job.lora_dropout,
        target_modules=job.lora_targets or "all-linear",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
    )
    # The adapter's config takes this name, by which its users find the base.
    model.name_or_path = job.pretrained.name
    with blaming_the_model("the adapter cannot be added", "check lora_targets"):
        return peft.get_peft_model(
            model, config, revision=None if job.pretrained.is_folder else job.pretrained.revision
        )
