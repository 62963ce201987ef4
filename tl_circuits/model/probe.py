"""Which parts of a model work as we read them, found by running it on a few random tokens.

A half-precision model is run in float32 for this, since its own rounding could hide a misreading.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from tl_circuits.core.devices import CPU, generator
from tl_circuits.core.errors import CircuitsError, first_line
from tl_circuits.model import families
from tl_circuits.model.checks import (
    FLOAT32_ROUNDING,
    Gap,
    first_fault,
    output_gap,
    pattern_gap,
    projection_gap,
    vector_gap,
)
from tl_circuits.model.hooks import LOGITS, attached, hook_name, suspended
from tl_circuits.model.parts.attention import for_every_head
from tl_circuits.model.view import View

# "heads" is only that each head's pattern and `z` can be hooked. "mlp" is that we can compute each MLP's output,
# if need be with the model's own module, and "neurons" that we can from its weights.
Part = Literal["heads", "qk", "ov", "embed", "unembed", "mlp", "neurons"]
PARTS: tuple[Part, ...] = ("heads", "qk", "ov", "embed", "unembed", "mlp", "neurons")

_ACTIVATIONS = ("resid_pre", "q", "k", "v", "pattern", "z", "attn_out", "mlp_out", "resid_post")
_OUTSIDE_THE_LAYERS = {"embed": "its embedding", "unembed": "its unembedding"}
_UNREADABLE = (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError, StopIteration)


class _Activations(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise AttributeError(f"it never fires {name}")


def _observe(view: View, tokens: Tensor) -> _Activations:
    seen, points = _Activations(), view.model.hook_dict

    def keep(name: str, activation: Tensor, hook: object) -> None:
        seen[name] = activation

    names = [hook_name(kind, layer) for layer in range(view.heads.n_layers) for kind in _ACTIVATIONS]
    hooks = [(name, partial(keep, name)) for name in names if name in points]
    with suspended(view.model), attached(view.model, hooks), view.in_float32():
        seen[LOGITS] = view.run(tokens)
    return _Activations({name: view.take(activation) for name, activation in seen.items()})


class _Probe:
    """Each method gives the gaps of one part, for one layer: how far the real run is from our reading."""

    def __init__(self, view: View, length: int) -> None:
        tokens = torch.randint(view.vocabulary.size, (1, length), generator=generator(0), device=CPU)
        tokens[0, 0] = view.vocabulary.start
        self.view, self.tokens = view, tokens.to(view.device)
        self.seen = _observe(view, self.tokens)

    def _get(self, activation: str, layer: int) -> Tensor:
        return self.seen[hook_name(activation, layer)]

    def heads(self, layer: int) -> Iterator[Gap]:
        z, pattern, length = self._get("z", layer), self._get("pattern", layer), self.tokens.shape[1]
        if z.shape[:-1] != (1, length, self.view.heads.n_heads) or pattern.shape != (1, z.shape[2], length, length):
            raise ValueError("its hooks do not show separate heads")
        yield vector_gap(f"layer {layer}'s attention output", z, z, FLOAT32_ROUNDING)  # Only NaN fails this.

    def qk(self, layer: int) -> Iterator[Gap]:
        attention = self.view.attention(layer)
        yield projection_gap(layer, attention, "Q", self.seen, FLOAT32_ROUNDING)
        yield projection_gap(layer, attention, "K", self.seen, FLOAT32_ROUNDING)
        yield pattern_gap(
            layer, attention, self._get("resid_pre", layer), self._get("pattern", layer), FLOAT32_ROUNDING
        )

    def ov(self, layer: int) -> Iterator[Gap]:
        attention, z, output = self.view.attention(layer), self._get("z", layer), self._get("attn_out", layer)
        yield projection_gap(layer, attention, "V", self.seen, FLOAT32_ROUNDING)
        values = for_every_head(self._get("v", layer).transpose(1, 2), self.view.heads.n_heads, dim=1)
        gathered = (self._get("pattern", layer) @ values).transpose(1, 2)
        yield vector_gap(f"what layer {layer}'s heads gather", gathered, z, FLOAT32_ROUNDING)
        yield output_gap(layer, attention, z.transpose(1, 2), output, FLOAT32_ROUNDING)
        after = self._get("resid_pre", layer) + output
        if self.view.has_mlps:
            after = after + self._get("mlp_out", layer)
        is_last = layer + 1 == self.view.heads.n_layers
        theirs = self._get("resid_post", layer) if is_last else self._get("resid_pre", layer + 1)
        yield vector_gap(f"the stream after layer {layer}", after, theirs, FLOAT32_ROUNDING)

    def mlp(self, layer: int, as_neurons: bool = False) -> Iterator[Gap]:
        if self.view.has_mlps:
            stream = self._get("resid_pre", layer)
            if not self.view.wiring.parallel:
                stream = stream + self._get("attn_out", layer)
            ours = self.view.adapter.mlp(layer, as_neurons=as_neurons)(stream)
            yield vector_gap(f"layer {layer}'s MLP output", ours, self._get("mlp_out", layer), FLOAT32_ROUNDING)

    def neurons(self, layer: int) -> Iterator[Gap]:
        return self.mlp(layer, as_neurons=True)

    def embed(self, layer: int) -> Iterator[Gap]:
        if self.view.heads.n_layers:
            self.view.first_norm(self._get("resid_pre", 0))  # Tables read tokens through it, so it must be there.
            yield vector_gap("the embedding", self.view.embed(self.tokens), self._get("resid_pre", 0), FLOAT32_ROUNDING)

    def unembed(self, layer: int) -> Iterator[Gap]:
        view, last = self.view, self.view.heads.n_layers - 1
        final = self._get("resid_post", last) if last >= 0 else view.embed(self.tokens)
        ours = view.unembedding.of_stream(final)
        yield vector_gap("the vector of logits", ours, self.seen[LOGITS], FLOAT32_ROUNDING)

    def fault(self, part: Part) -> str | None:
        gaps_of: Callable[[int], Iterator[Gap]] = getattr(self, part)
        n_layers = 1 if part in _OUTSIDE_THE_LAYERS else self.view.heads.n_layers
        gaps: list[Gap] = []
        for layer in range(n_layers):
            try:
                gaps.extend(gaps_of(layer))
            except torch.OutOfMemoryError:
                raise
            except _UNREADABLE as error:
                where = _OUTSIDE_THE_LAYERS.get(part, f"layer {layer}")
                return f"{where} is not built as a transformer's usually is ({_briefly(error)})"
        fault = first_fault(gaps)
        return None if fault is None else str(fault)


def _briefly(error: Exception) -> str:
    return first_line(error)[:160].rstrip(".")


def _unsupported(view: View) -> str | None:
    """What rules out every reading of the weights."""
    config = view.adapter.config
    is_quantised = getattr(view.cfg, "load_in_4bit", False) or getattr(config, "quantization_config", None)
    if is_quantised or not all(p.is_floating_point() and p.element_size() > 1 for p in view.model.parameters()):
        return "it is quantised"
    if families.is_post_norm(view.cfg.original_architecture, config):
        return "it uses post-norm"
    return None


def _check_finite(view: View) -> None:
    verdicts = {}
    for name, weight in view.model.named_parameters():
        if weight.dtype.itemsize > 1 and not weight.is_meta and weight.numel():
            extremes = torch.stack(torch.aminmax(weight.detach()))  # NaN or infinity shows in one of these two.
            verdicts[name] = extremes.isfinite().all().to(view.device)
    for name, is_finite in zip(verdicts, torch.stack(list(verdicts.values())).tolist(), strict=True):
        if not is_finite:
            name = name.replace("._original_component", "")
            raise CircuitsError(f"{view.name} has NaN or infinite weights, in {name}. Load or initialise it again.")


def find_faults(view: View, length: int) -> dict[Part, str]:
    """What is wrong with each part that fails."""
    _check_finite(view)
    unsupported = _unsupported(view)
    try:
        probe = _Probe(view, length)
    except torch.OutOfMemoryError:
        raise
    except _UNREADABLE as error:
        return dict.fromkeys(PARTS, unsupported or f"its own forward pass fails ({_briefly(error)})")
    faults: dict[Part, str | None] = {"heads": probe.fault("heads")}  # The one part that reads no weights.
    for part in ("neurons", "qk", "ov", "embed", "unembed"):
        faults[part] = unsupported or probe.fault(part)
    if faults["neurons"]:  # An MLP that we can't read as neurons may still be run as it is.
        faults["mlp"] = unsupported or probe.fault("mlp")
    return {part: fault for part, fault in faults.items() if fault}
