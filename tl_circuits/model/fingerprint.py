"""A quick summary of all that a model's forward pass depends on, so that a check never outlives what it checked.

Version counters won't do: an edit through `.data` leaves them as they were. So the tensors themselves are read.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tl_circuits.model.hooks import every_module, has_pytorch_hooks
from tl_circuits.model.library import Model

_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def _summary(value: Any, depth: int = 2) -> Any:
    """Plain values as they are, containers to this depth, and anything else by its identity."""
    if isinstance(value, _PLAIN):
        return value if value == value else "NaN"  # NaN would never equal an earlier summary.
    if isinstance(value, dict) and depth:
        return [(key, _summary(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple | set) and depth:
        return [_summary(item, depth - 1) for item in value]
    return id(value)


def _settings(module: nn.Module) -> Iterator[Any]:
    """Which module this is, its PyTorch hooks, and its switches, such as whether a LoRA adapter is on."""
    state = vars(module)
    suspendable = state.get("fwd_hooks")
    yield id(module), id(type(module).forward), len(module._forward_pre_hooks)
    if suspendable is not None:  # A hook point. Checks are made with TransformerLens's own hooks suspended.
        yield len(module._forward_hooks) - len(suspendable)
        return
    yield list(module._forward_hooks)
    keeps_scratch = "model_bridge" in type(module).__module__  # A bridge notes its last pass in private attributes.
    for name in state.keys() - _OF_EVERY_MODULE:
        if not (keeps_scratch and name.startswith("_")):
            yield name, _summary(state[name], depth=1 if keeps_scratch else 2)


def _sum_of_bits(tensor: Tensor) -> Tensor:
    whole_numbers = _SAME_SIZE[tensor.element_size()]
    return tensor.view(whole_numbers).sum(dtype=whole_numbers).long()


class _Checksums:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._waves: dict[tuple[Any, ...], Tensor] = {}

    def of(self, tensor: Tensor) -> Tensor:
        """The sum of its bits shows the least edit. It misses a shuffle or a change of sign, which a wave shows."""
        if tensor.element_size() not in _SAME_SIZE or tensor.is_meta or tensor.is_quantized:
            return torch.zeros((), dtype=torch.int64, device=self._device)
        tensor = tensor.detach()
        checksum = _sum_of_bits(tensor)
        if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.ndim:
            by_row = self._along_wave(tensor).flatten().float()
            checksum = checksum + _sum_of_bits(self._along_wave(by_row))
        return checksum.to(self._device)

    def _along_wave(self, tensor: Tensor) -> Tensor:
        key = tensor.shape[-1], tensor.device, tensor.dtype
        if key not in self._waves:
            self._waves[key] = torch.arange(tensor.shape[-1], device=tensor.device).cos().to(tensor.dtype)
        return tensor @ self._waves[key]


def _is_of_attention(name: str) -> bool:
    return any(part in name for part in ("attn", "ln1", "rotary", "ln_final"))


@dataclass(frozen=True)
class Fingerprint:
    settings: list[Any]
    checksums: dict[str, int]

    @classmethod
    def of(cls, model: Model, config: Any, *, attention_only: bool = False) -> "Fingerprint":
        """Reading every weight takes longer than some analyses of the attention weights, which need only those."""
        settings = [_summary(vars(options), depth=3) for options in (model.cfg, config) if options is not None]
        settings.append(len(nn.modules.module._global_forward_hooks))
        settings.append([id(module) for module in every_module(model) if has_pytorch_hooks(module)])
        sums: dict[str, Tensor] = {}
        checksum = cache(_Checksums(model.W_E.device).of)  # A tied embedding is read once.
        for path, module in model.named_modules():
            settings.extend(_settings(module))
            if attention_only and not _is_of_attention(path):
                continue
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    sums[f"{path}.{name} {tensor.dtype}"] = checksum(tensor)
        checksums = torch.stack(list(sums.values())).tolist() if sums else []  # One transfer for the whole model.
        return cls(settings, dict(zip(sums, checksums, strict=True)))

    def is_part_of(self, earlier: "Fingerprint") -> bool:
        return self.settings == earlier.settings and self.checksums.items() <= earlier.checksums.items()
