"""One rank's shards of the model, under DeepSpeed."""

import torch
from torch import nn

from hivetrain.config.arguments import TrainerArguments
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.shards.rank import ShardedRank
from hivetrain.trainer.zero.engine import ZeroEngine
from hivetrain.trainer.zero.refusals import require_partitionable


class ZeroRank(ShardedRank):
    engine: ZeroEngine

    def _shard(self, model: nn.Module, hardware: Hardware, arguments: TrainerArguments) -> ZeroEngine:
        require_partitionable(model, hardware.device)
        _leave_meta(model)
        engine = ZeroEngine(self._task, model, hardware, arguments, self.shards)
        for name, each in model.named_parameters():
            self._add_rows(name, engine.rows.weights[each].zero_(), engine.shapes[each], each.requires_grad)
        self._to_publish = list(model.parameters())
        return engine

    def _before_backward(self, weights_changed: bool) -> None:
        super()._before_backward(weights_changed)
        if weights_changed:
            self.engine.rows.publish(self._to_publish)
            if self._task.shared_part(self.engine.model) is None:
                # An adapter's base is loaded only once. Other frozen weights come anew with each download.
                self._to_publish = [each for each in self._to_publish if each.requires_grad]

    def _keep(self, gradients: list[torch.Tensor | None], share: float) -> None:
        super()._keep(gradients, share)
        self.engine.drop_gradients()


def _leave_meta(model: nn.Module) -> None:
    """Give meta parameters host memory, which costs nothing until it is written to. `to_empty` would untie them."""
    for parameter in model.parameters():
        if parameter.is_meta:
            real = nn.Parameter(torch.empty_like(parameter, device="cpu"), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, real)
