"""Which analyses a model can be given.

`probe.py` finds which parts of a model work as we read them. Its verdict is kept until the model's fingerprint changes.
"""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from tl_circuits.core.errors import CircuitsError
from tl_circuits.model.analysis import set_for_analysis
from tl_circuits.model.fingerprint import Fingerprint
from tl_circuits.model.hooks import every_module, has_pytorch_hooks
from tl_circuits.model.library import Model
from tl_circuits.model.probe import PARTS, Part, probe_model
from tl_circuits.model.splices import without_splices
from tl_circuits.model.view import Reading, View

EVERY_PART: tuple[Part, ...] = ("heads", "qk", "ov", "embed", "unembed")

_PROBE_LENGTH, _LONGEST_PROBE = 16, 1024


@dataclass(frozen=True)
class _Verdict:
    fingerprint: Fingerprint
    length: int
    reading: Reading


_VERDICTS: WeakKeyDictionary[Model, _Verdict] = WeakKeyDictionary()


def _reading(view: View, parts: tuple[Part, ...], length: int) -> Reading:
    model, config, known = view.model, view.adapter.config, _VERDICTS.get(view.model)
    length = min(max(length, _PROBE_LENGTH), _LONGEST_PROBE, view.n_ctx)
    # A refusal is never taken from memory, in case the user has mended the model in a way that we can't see.
    if known and known.length >= length and not known.reading.faults.keys() & set(parts):
        attention_only = bool(parts) and set(parts) <= {"qk", "ov"}
        if Fingerprint.of(model, config, attention_only=attention_only).is_part_of(known.fingerprint):
            return replace(known.reading, kept={}) if attention_only else known.reading
    with set_for_analysis(model), without_splices(model):
        reading = probe_model(view, length)
    fingerprint = Fingerprint.of(model, config)
    if known and fingerprint == known.fingerprint:
        reading = replace(reading, kept=known.reading.kept)
    _VERDICTS[model] = _Verdict(fingerprint, length, reading)
    return reading


def _cause(view: View, fault: str) -> str:
    """Only what is really there is blamed."""
    if "quantised" in fault:
        return "Load it without quantisation, in bfloat16 if memory is short."
    if "post-norm" in fault or "streams" in fault:
        return "The framework needs each layer to read one stream through a norm, and to add to it."
    if "NaN" in fault:
        return "Its activations overflow: load it in float32 or bfloat16."
    if any(weight.is_meta for weight in view.model.parameters()):
        return "Some of its weights are offloaded, and can't be read. Load it whole, in bfloat16 if memory is short."
    modules = every_module(view.model)
    if any("lora" in f"{type(module).__module__}.{type(module).__name__}".lower() for module in modules):
        return "It has a LoRA adapter, which is the likely cause: merge it into the weights first."
    if hooked := next(filter(has_pytorch_hooks, modules), None):
        return f"A PyTorch hook on its {type(hooked).__name__} is the likely cause: remove it."
    return "That part of its architecture is not one whose weights we can read."


def read(model: Model, *parts: Part, length: int = 0) -> View:
    """A view of `model`, refused unless these parts of it work as we read them, on inputs of this length."""
    view = View(model)
    faults = view.with_reading(_reading(view, parts, length)).reading.faults
    view.verified = frozenset(PARTS).difference(faults)
    for part in parts:
        if fault := faults.get(part):
            others = "" if "nodes" in faults else " trace, ablate and patch need no weights read, and still work."
            raise CircuitsError(f"{view.name} can't be given this analysis: {fault}. {_cause(view, fault)}{others}")
    return view


def require(view: View, *parts: Part) -> None:
    """Refuse a view that `read` has just given, unless these parts passed too."""
    if not view.verified.issuperset(parts):
        view.verified = read(view.model, *parts).verified


def read_linear(model: Model, analysis: str) -> View:
    """A view of a model that is linear once its patterns and norm scales are frozen."""
    if View(model).has_mlps:
        raise CircuitsError(
            f"{analysis} needs an attention-only model: MLPs are not linear, so the logits are not a sum "
            "over paths of heads. Try 'code-2l', or use expand_logits, trace and patch, which work with MLPs."
        )
    return read(model, *EVERY_PART)
