"""Which analyses a model can be given.

`probe.py` finds which parts of a model work as we read them. Its verdict is kept until the model's fingerprint changes.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tl_circuits.core.errors import CircuitsError
from tl_circuits.model.borrowing import borrowed
from tl_circuits.model.fingerprint import Fingerprint
from tl_circuits.model.library import Model
from tl_circuits.model.probe import PARTS, Part, find_faults
from tl_circuits.model.view import View

EVERY_PART: tuple[Part, ...] = ("heads", "qk", "ov", "embed", "unembed")

_PROBE_LENGTH, _LONGEST_PROBE = 16, 1024


@dataclass(frozen=True)
class _Verdict:
    fingerprint: Fingerprint
    length: int
    faults: dict[Part, str]


_VERDICTS: WeakKeyDictionary[Model, _Verdict] = WeakKeyDictionary()


def _faults(view: View, parts: tuple[Part, ...], length: int) -> dict[Part, str]:
    model, config, known = view.model, view.adapter.config, _VERDICTS.get(view.model)
    length = min(max(length, _PROBE_LENGTH), _LONGEST_PROBE, view.n_ctx)
    # A refusal is never taken from memory, in case the user has mended the model in a way that we can't see.
    if known and known.length >= length and not known.faults.keys() & set(parts):
        attention_only = bool(parts) and set(parts) <= {"qk", "ov"}
        if Fingerprint.of(model, config, attention_only=attention_only).is_part_of(known.fingerprint):
            return known.faults
    with borrowed(model):
        faults = find_faults(view, length)
    _VERDICTS[model] = _Verdict(Fingerprint.of(model, config), length, faults)
    return faults


def _likely_cause(view: View, fault: str) -> str:
    if "quantised" in fault:
        return "Load it without quantisation, in bfloat16 if memory is short."
    if "post-norm" in fault:
        return "The framework needs each layer to read the stream through a norm, and to add to it."
    if "NaN" in fault:
        return "Its activations overflow: load it in float32 or bfloat16."
    modules = list(view.model.modules())
    if any("lora" in f"{type(module).__module__}.{type(module).__name__}".lower() for module in modules):
        return "It has a LoRA adapter, which is the likely cause: merge it into the weights first."
    if any(len(module._forward_hooks) > len(vars(module).get("fwd_hooks", ())) for module in modules):
        return "A PyTorch hook on one of its modules, or an unmerged LoRA adapter, is the likely cause: remove it."
    return "An unmerged LoRA adapter or a replaced module is a common cause; else its architecture is not supported."


def read(model: Model, *parts: Part, length: int = 0) -> View:
    """A view of `model`, refused unless these parts of it work as we read them, on inputs of this length."""
    view = View(model)
    faults = _faults(view, parts, length)
    view.verified = frozenset(PARTS).difference(faults)
    for part in parts:
        if fault := faults.get(part):
            others = "" if "heads" in faults else " head_scores, ablate and patch read no weights, and still work."
            raise CircuitsError(
                f"{view.name} can't be given this analysis: {fault}. {_likely_cause(view, fault)}{others}"
            )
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
