"""TRL's `SFTTrainer` and `DPOTrainer`, as peers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import TrainerState

from hivetrain import extras
from hivetrain.errors import ConfigError
from hivetrain.integrations.ranks.transformers import read_model
from hivetrain.integrations.transformers import CollaborativeTrainer
from hivetrain.integrations.weight_hashes import Requirement, hash_weights
from hivetrain.loop_checks.checksums import checksum, has_changed
from hivetrain.tasks.base_precision import keep_quantized_layout

extras.require("trl", "CollaborativeSFTTrainer or CollaborativeDPOTrainer")

from trl import DPOTrainer, SFTTrainer  # noqa: E402

_RECORDS_KEY = "hivetrain_records"


class _CountingCollator:
    def __init__(self, collate: Callable[[Sequence[Any]], Any]) -> None:
        self._collate = collate

    def __call__(self, records: Sequence[Any]) -> dict[str, Any]:
        return {**self._collate(records), _RECORDS_KEY: len(records)}


class _RecordCountingTrainer(CollaborativeTrainer):
    """Counts samples before they are collated, since a pair becomes two rows and a padding-free batch becomes one."""

    def _enter(self, state: TrainerState) -> None:
        loader: Any = self.callback_handler.train_dataloader
        # Accelerate's loaders wrap a plain DataLoader.
        loader = getattr(loader, "base_dataloader", loader)
        self._undo.callback(setattr, loader, "collate_fn", loader.collate_fn)
        loader.collate_fn = _CountingCollator(loader.collate_fn)
        super()._enter(state)

    def _count_samples(self, inputs: Any) -> int:
        return inputs.pop(_RECORDS_KEY)


class CollaborativeSFTTrainer(_RecordCountingTrainer, SFTTrainer):
    """An `SFTTrainer` whose steps are a run's, as in `CollaborativeTrainer`. Peers weigh by their counted tokens."""

    _supported_base = SFTTrainer

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """`Trainer` counts no tokens for a model that takes no loss arguments, but TRL's loss is still their mean."""
        if (count := super()._get_num_items_in_batch(batch_samples, device)) is not None:
            return count
        count = sum(batch["labels"][..., 1:].ne(-100).sum().to(device) for batch in batch_samples)
        return self.accelerator.reduce(count, "sum") if self.args.average_tokens_across_devices else count


class CollaborativeDPOTrainer(_RecordCountingTrainer, DPOTrainer):
    """A `DPOTrainer` whose steps are a run's, as in `CollaborativeTrainer`. Peers weigh by their pairs.

    A joiner whose reference model is not the founder's is refused.
    """

    _supported_base = DPOTrainer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self.args, "sync_ref_model", False):
            raise ConfigError("sync_ref_model moves the reference model, which a joiner is not sent; turn it off")
        self._keep_quantized_layouts()
        # This cannot wait for `train`, where a checkpoint replaces the weights that TRL has precomputed with.
        self._reference = self._identify_reference()
        self._reference_checksums = [checksum(each) for each in self._separate_reference_weights()]

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """TRL calls this within its constructor, before ours has prepared the models."""
        self._keep_quantized_layouts()
        return super()._precompute_ref_logps(*args, **kwargs)

    def _keep_quantized_layouts(self) -> None:
        for model in (self.model, self.ref_model):
            if model is not None:
                keep_quantized_layout(model)

    def _identify_reference(self) -> str:
        if self.ref_model is not None:
            return hash_weights(weights for _, weights in self._whole_parameters(self.ref_model))
        if not self.precompute_ref_logps:
            # The base and TRL's "ref" adapter are parameters of the model, so a joiner is sent the run's.
            return "the frozen weights"
        model: Any = self.model
        has_adapter = hasattr(model, "peft_config")
        # TRL may have given the model to an engine of its own to precompute with.
        pairs = self._whole_parameters(getattr(self, "_precompute_engine", None) or model)
        return hash_weights(weights for each, weights in pairs if not (has_adapter and each.requires_grad))

    def _whole_parameters(self, model: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield each parameter with all of its values, of which this rank may hold a part."""
        own = read_model(model, self.args.device)
        return zip((shard.parameter for shard in own.shards), own.whole_weights(), strict=True)

    def _separate_reference_weights(self) -> list[torch.Tensor]:
        if self.ref_model is None:
            return []
        own = read_model(self.ref_model, self.args.device)
        with own.in_shards():
            return [shard.local() for shard in own.shards]

    def _requirements(self) -> dict[str, Requirement]:
        refusal = (
            "this peer's reference model differs from the run's; start from the model that the founder started from, "
            "and not from a checkpoint, with the same ref_model and precompute_ref_log_probs"
        )
        return super()._requirements() | {"reference_model": Requirement(self._reference, refusal)}

    def _take_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if any(map(has_changed, self._separate_reference_weights(), self._reference_checksums)):
            raise ConfigError(
                "ref_model was edited on this peer, and a joiner's would differ; leave it as it was loaded"
            )
        return super()._take_step(model, inputs, num_items_in_batch)
