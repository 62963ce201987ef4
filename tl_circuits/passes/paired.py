"""The paired mode: it applies `rules.py` to any code that is run twice, first on corrupt and then on clean.

The first run is recorded on a tape. In the second, each operation meets its twin there, and autograd is given the
rule in place of the derivative. Nothing here knows what the code computes.
"""

import inspect
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import proxy

import torch
from jaxtyping import Bool
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tl_circuits.passes.rules import (
    COMPARISONS,
    ELEMENTWISE,
    PRODUCTS,
    SPELLED_OUT,
    Pair,
    chord_slope,
    extreme_rule,
    logarithmic_mean,
)

Rule = Callable[[Tensor], Tensor]

_SOFTMAXES = frozenset({"softmax", "log_softmax", "logsumexp"})
_EXTREMES = frozenset({"max", "min", "amax", "amin"})
_COPIES = frozenset({"expand", "repeat_interleave"})
_HANDLES_A_WEIGHT = frozenset({"__get__", "to"})
_TAKES_A_STEP = frozenset({"to", "type", "type_as", "float", "double", "mul", "rmul", "imul"})
_READS_VALUES = frozenset({"item", "tolist", "numpy", "bool", "float", "int"})


class _WithRule(torch.autograd.Function):
    """Gives a value that is already computed, and carries `g` back to `x` by the rule."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Callable[[], Tensor], rule: Rule | None) -> Tensor:
        ctx.rule = rule
        return value()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        return ctx.rule(g), None, None


def with_rule(x: Tensor, y: Tensor, rule: Rule | None) -> Tensor:
    return _WithRule.apply(x, y.detach, rule)


@dataclass(frozen=True)
class Operation:
    """One that may have no rule. `fails` says whether that mattered, if we can tell from the operation alone."""

    name: str
    modules: list[nn.Module]  # Those that it ran inside, innermost first.
    fails: Bool[Tensor, ""] | None = None
    is_outside_autograd: bool = False

    @classmethod
    def now(cls, name: str, fails: Tensor | None = None) -> "Operation":
        modules, is_outside_autograd = [], fails is None and not torch.is_grad_enabled()
        for frame, _ in traceback.walk_stack(inspect.currentframe()):  # By default it skips the nearest frames.
            if frame.f_code.co_name == "_call_impl":
                modules.append(frame.f_locals["self"])
            elif frame.f_code.co_name == "apply" and not modules and "cls" in frame.f_locals:
                name, is_outside_autograd = frame.f_locals["cls"].__name__, False  # A custom autograd function.
        return cls(name, modules, fails, is_outside_autograd)


class Diverged(Exception):
    """The two runs did not do the same operations, so these can't be paired."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation


def is_live(x: Any) -> bool:
    """Whether it depends on the input, and so may differ between the runs."""
    return any(map(is_live, x)) if isinstance(x, list | tuple) else isinstance(x, Tensor) and x.requires_grad


def _usable(x: Any) -> Any:
    """Weights are constants here. A tensor that was made in inference mode can't be saved, but its copy can."""
    if isinstance(x, Tensor):
        return x.clone() if x.is_inference() else x.detach() if isinstance(x, nn.Parameter) else x
    return type(x)(map(_usable, x)) if type(x) in (list, tuple) else x


class Paired(TorchFunctionMode):
    """Use `run()` twice. `suspects` are the operations without a rule that the second run met."""

    def __init__(self, on_lookup: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.is_second, self.n_pauses = False, 0
        self.suspects: list[Operation] = []
        self.copied: list[tuple[Tensor, Tensor]] = []  # Each tensor that the second run repeated, with its copies.
        self.keeps_softmax = False
        self.latest_softmax: Pair | None = None  # Its input, and the mean of both runs' outputs.
        self.largest_score: Tensor | None = None  # That has entered a softmax, in either run.
        self._on_lookup = on_lookup
        self._tape: deque[tuple[str, torch.Size, Any]] = deque()
        self._running, self._ignores_no_grad = "", False
        self._steps: dict[int, tuple[Tensor, Tensor]] = {}  # Each comparison's answer, and the same as a live number.

    @contextmanager
    def run(self, *, only_values: bool = False) -> Iterator[None]:
        """With `only_values`, nothing is paired but what is given to `twin`."""
        if only_values:
            yield
        else:
            pack = partial(Paired._mean_with_twin, proxy(self))  # Autograd keeps this, out of the collector's sight.
            with torch.enable_grad(), self, torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
                yield
        if self.is_second and self._tape:
            raise Diverged(Operation(self._tape[0][0], []))
        self.is_second, self._steps = True, {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside this, code runs as it is."""
        try:
            self.n_pauses += 1
            yield
        finally:
            self.n_pauses -= 1

    def despite_no_grad(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Follows the difference even through the parts of this call that turn autograd off."""
        try:
            self._ignores_no_grad = True
            return function(*args)
        finally:
            self._ignores_no_grad = False

    def twin(self, name: str, shape: torch.Size, make: Callable[[], Any]) -> Any:
        """In the first run, this records what `make` gives. In the second, it gives that back."""
        if not self.is_second:
            self._tape.append((name, shape, make()))
            return None
        if not self._tape or self._tape[0][:2] != (name, shape):
            raise Diverged(Operation.now(name))
        return self._tape.popleft()[2]

    def _mean_with_twin(self, saved: Tensor) -> Tensor:
        """The product rule, for every product at once: autograd is handed the mean of each operand that it saves."""
        name, was_live = self._running, saved.requires_grad
        with self.paused():
            value = saved.detach()
            twin = None if self.n_pauses > 1 else self.twin(name, value.shape, lambda: value)
            if twin is None or twin.data_ptr() == value.data_ptr():
                return value
            if not (was_live and name in PRODUCTS):  # The rule holds only if this is the same in both runs.
                differs = (value != twin) & (value == value)
                self.suspects.append(Operation.now(name, differs.any()))
            return torch.lerp(value, twin, 0.5) if was_live else value

    def _chord(self, name: str, function: Rule, x: Tensor) -> Tensor:
        with self.paused():
            here = x.detach()
            y = function(here)
            twin = self.twin(name, x.shape, lambda: (here.clone(), y.clone()))
            if twin is None:
                return with_rule(x, y, None)
            slope = chord_slope(function, (here, twin[0]), (y, twin[1]))
            return with_rule(x, y, lambda g: g * slope)

    def _softmax(self, name: str, x: Tensor, y: Tensor, dim: int) -> Tensor:
        with self.paused():
            largest = x.detach().amax(dim).abs().nan_to_num(0, 0).max()
            self.largest_score = largest if self.largest_score is None else largest.max(self.largest_score.to(largest))
            twin = self.twin(name, x.shape, lambda: (x.detach().log_softmax(dim), y if self.keeps_softmax else None))
            if twin is None:
                return with_rule(x, y, None)
            if self.keeps_softmax:
                self.latest_softmax = x, torch.lerp(y, twin[1], 0.5)
            weights = logarithmic_mean(x.detach(), twin[0], dim)
            totals = weights.sum(dim, keepdim=True)

        def rule(g: Tensor) -> Tensor:
            if name == "softmax":
                weighted = weights * g
                return weighted.addcmul_(weights, weighted.sum(dim, keepdim=True) / totals, value=-1)
            if name == "log_softmax":
                return g - weights * (g.sum(dim, keepdim=True) / totals)
            return weights * (g.view_as(totals) / totals)

        return with_rule(x, y, rule)

    def _extreme(self, name: str, x: Tensor, found: Any, dim: int) -> Any:
        """`found` is the values, or the values and their indices."""
        with self.paused():
            here, y = x.detach(), found[0] if isinstance(found, tuple) else found
            kept = y if y.ndim == x.ndim else y.unsqueeze(dim)
            twin = self.twin(name, x.shape, lambda: (here.clone(), kept))
            y = with_rule(x, y.clone(), twin and partial(extreme_rule, (here, twin[0]), (kept, twin[1]), dim))
        return type(found)((y, found[1])) if isinstance(found, tuple) else y

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        full_name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if full_name == "_set_grad_enabled" and self._ignores_no_grad and not self.n_pauses:
            return None
        if full_name in _HANDLES_A_WEIGHT and isinstance(args[0], nn.Parameter):
            # Offloading replaces weights during a pass, and must find each as it is.
            found = function(*args, **kwargs)
            return found.detach() if isinstance(found, Tensor) and found is not args[0] else found
        if full_name in ("__get__", "__set__"):
            return function(*args, **kwargs)
        args, kwargs = _usable(args), {key: _usable(value) for key, value in kwargs.items()}
        if self.n_pauses:
            return function(*args, **kwargs)
        name = full_name.strip("_")
        if self._steps and name in _TAKES_A_STEP:
            args = [self._steps[id(x)][1] if id(x) in self._steps else x for x in args]
        if name == "embedding" and self._on_lookup is not None and torch.is_grad_enabled():
            return self._on_lookup(function(*args, **kwargs))
        if not (is_live(args) or is_live(list(kwargs.values()))):
            return function(*args, **kwargs)

        result = self._by_rule(full_name, function, args, kwargs) if torch.is_grad_enabled() else None
        if result is None:
            try:
                self._running = name
                result = function(*args, **kwargs)
            finally:
                self._running = ""
        if self.is_second and name in _COPIES and is_live(result) and result.numel() > args[0].numel():
            self.copied.append((args[0], result))
        is_a_value = isinstance(result, Tensor) and not name.endswith("like") and not name.startswith("new")
        if self.is_second and not is_live(result) and (is_a_value or name in _READS_VALUES):
            self.suspects.append(Operation.now(name))
        return result

    def _by_rule(self, full_name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """None if autograd's own step is to be used."""
        name = full_name.strip("_")
        name = {"idiv": "div", "itruediv": "div", "ipow": "pow"}.get(name, name)
        if not args:
            return None
        x, *rest = args
        is_in_place = kwargs.get("inplace") or full_name.startswith("__i") or full_name == f"{name}_"
        y = None
        if name in COMPARISONS and not is_live(x):  # Python turns `x > weight` into `weight < x`.
            return self._comparison(name, lambda value: function(x, value), rest[0]) if rest else None
        if name in SPELLED_OUT:
            with self:
                y = SPELLED_OUT[name](x.clone() if is_in_place else x, *rest, **kwargs)
        if y is None and is_live(x) and not is_live(rest) and not is_live(list(kwargs.values())):
            dim = rest[0] if rest else kwargs.get("dim")
            if name in ELEMENTWISE:
                y = self._chord(name, lambda at: function(at.clone() if is_in_place else at, *rest, **kwargs), x)
            elif name in _SOFTMAXES and isinstance(dim, int):
                y = self._softmax(name, x, function(x.detach(), *rest, **kwargs), dim)
            elif name in _EXTREMES and isinstance(dim, int):
                return self._extreme(name, x, function(x.detach(), *rest, **kwargs), dim)
            elif name in COMPARISONS:
                return self._comparison(name, lambda value: function(value, *rest, **kwargs), x)
        return x.copy_(y) if is_in_place and y is not None else y

    def _comparison(self, name: str, compare: Rule, x: Tensor) -> Tensor:
        """Its answer can't carry `g`. So where that is used as a number, as in a JumpReLU, a step takes its place."""
        answer = compare(x.detach())
        if answer.shape == x.shape:
            self._steps[id(answer)] = answer, self._chord(name, lambda value: compare(value).to(x.dtype), x)
        return answer
