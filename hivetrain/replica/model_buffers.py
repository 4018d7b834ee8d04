"""Finds a model's buffers, tells which of them have changed, and copies them to and from the CPU."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from hivetrain.errors import ConfigError
from hivetrain.replica.parameters import describe

# Tensors by the index of their buffer.
Buffers = dict[int, torch.Tensor]


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The dense buffers that a checkpoint would hold. The others are caches, which each peer computes."""
    state = model.state_dict(keep_vars=True)
    # A wrapper, such as that of activation checkpointing, may save a buffer under another name.
    saved = {id(tensor) for tensor in state.values()}
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if (name in state or id(buffer) in saved) and buffer.layout == torch.strided and not buffer.is_quantized
    }


class ModelBuffers:
    """A model's persistent buffers, by their index in `specs`.

    Each call looks them up again, since a module may assign a new tensor to one. No forward pass may run meanwhile.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self._model = nn.Module() if model is None else model
        buffers, modules = persistent_buffers(self._model), dict(self._model.named_modules())
        self.specs = tuple(describe(name, buffer) for name, buffer in buffers.items())
        paths = (name.rpartition(".") for name in buffers)
        self._places = [(modules[path], attribute) for path, _, attribute in paths]
        # The tensors that may be written in place. One that a module has assigned since may view a batch or a weight.
        self._writable = list(buffers.values())
        # What `changed` compares with, on each buffer's device.
        self._baseline: Buffers = {}
        # How many buffers of any kind `refuse_new` last accepted.
        self._count_seen = len(buffers)

    def __len__(self) -> int:
        return len(self.specs)

    def refuse_new(self) -> None:
        """Raise if the model has gained a persistent buffer, which the run's checkpoints would lack."""
        if (count := sum(1 for _ in self._model.buffers())) == self._count_seen:
            return
        # Buffers are matched by identity, since wrapping a module renames its buffers.
        known = {id(self._live(index)) for index in range(len(self))}
        for name, buffer in persistent_buffers(self._model).items():
            if id(buffer) not in known:
                raise ConfigError(
                    f"buffer {name} was added after this peer entered the run; "
                    "add it before that, or register it with persistent=False to keep it out of the run"
                )
        self._count_seen = count

    def _live(self, index: int) -> torch.Tensor:
        buffer, spec = getattr(*self._places[index]), self.specs[index]
        if not isinstance(buffer, torch.Tensor) or buffer.shape != spec.shape:
            now = f"has shape {list(buffer.shape)}" if isinstance(buffer, torch.Tensor) else "is not a tensor"
            raise ConfigError(
                f"buffer {spec.name} {now}, and had shape {list(spec.shape)} when this peer entered the run; "
                "give it its last shape before that, or register it with persistent=False to keep it out of the run"
            )
        return buffer

    def dtype(self, index: int) -> torch.dtype:
        return self._live(index).dtype

    def read(self, indices: Iterable[int] | None = None) -> Buffers:
        """Return CPU copies of the buffers at `indices`, or of them all."""
        live = {index: self._live(index) for index in (range(len(self)) if indices is None else indices)}
        copies = _moved(live, dict.fromkeys(live, torch.device("cpu")))
        return {index: copies[index].clone() if buffer.is_cpu else copies[index] for index, buffer in live.items()}

    @torch.no_grad()
    def write(self, values: Mapping[int, torch.Tensor]) -> None:
        for index, value in self._like_live(values).items():
            if (buffer := self._live(index)) is not self._writable[index] or 0 in buffer.stride():
                buffer = self._writable[index] = torch.empty_like(buffer)
                setattr(*self._places[index], buffer)
            buffer.copy_(value)

    def set_baseline(self, values: Mapping[int, torch.Tensor]) -> None:
        """The tensors are kept, so nothing may write to them afterwards."""
        self._baseline |= self._like_live(values)

    def changed(self) -> list[int]:
        """The buffers that differ from their baseline in any bit. It waits for each device once."""
        flags: dict[torch.device, Buffers] = defaultdict(dict)
        for index, baseline in self._baseline.items():
            buffer = self._live(index)
            # The model may have been moved or cast.
            baseline = self._baseline[index] = baseline.to(buffer.device, buffer.dtype)
            flags[buffer.device][index] = (bytes_of(buffer) != bytes_of(baseline)).any()
        answers = (zip(each, torch.stack(list(each.values())).tolist(), strict=True) for each in flags.values())
        return sorted(index for answer in answers for index, differs in answer if differs)

    def _like_live(self, values: Mapping[int, torch.Tensor]) -> Buffers:
        cast = {index: value.to(self.dtype(index)) for index, value in values.items()}
        return _moved(cast, {index: self._live(index).device for index in cast})


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().reshape(-1)
    # Even a contiguous tensor may have another stride, if it has one value or none.
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def _moved(tensors: Buffers, devices: Mapping[int, torch.device]) -> Buffers:
    """Move the tensors in one transfer for each device and dtype, since a net may have hundreds of small buffers."""
    moved = {index: tensor.detach() for index, tensor in tensors.items()}
    groups: dict[tuple[torch.device, torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, tensor in moved.items():
        if tensor.device != devices[index]:
            groups[tensor.device, devices[index], tensor.dtype].append(index)
    for (_, device, _), indices in groups.items():
        flat = torch.cat([moved[index].reshape(-1) for index in indices]).to(device)
        for index, piece in zip(indices, flat.split([moved[index].numel() for index in indices]), strict=True):
            moved[index] = piece.view(moved[index].shape)
    return moved
