"""TransformerLens's classes, imported on first use because the import takes seconds."""

from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

from torch import Tensor, nn

if TYPE_CHECKING:
    from transformer_lens import FactoredMatrix, HookedTransformer
    from transformer_lens.model_bridge import TransformerBridge

    Model: TypeAlias = HookedTransformer | TransformerBridge

    class CircuitMatrix(FactoredMatrix):
        conventions: dict[str, Any]
        notes: tuple[str, ...]

else:
    Model = nn.Module  # No version of TransformerLens has a base class for both.

    @runtime_checkable
    class CircuitMatrix(Protocol):
        """TransformerLens's `FactoredMatrix`, the product of `A` and `B`, with the choices behind it."""

        A: Tensor
        B: Tensor
        conventions: dict[str, Any]
        notes: tuple[str, ...]


@cache
def hooked_transformer() -> Any:
    """The `HookedTransformer` class, or None from 4.0 on."""
    try:
        from transformer_lens import HookedTransformer
    except ImportError:
        return None
    return HookedTransformer


@cache
def bridge() -> Any:
    """The `TransformerBridge` class, or None before 3.0."""
    try:
        from transformer_lens.model_bridge import TransformerBridge
    except ImportError:
        return None
    return TransformerBridge


def config_class() -> Any:
    if hooked_transformer():
        from transformer_lens import HookedTransformerConfig

        return HookedTransformerConfig
    from transformer_lens.config import TransformerBridgeConfig

    return TransformerBridgeConfig


def factored(left: Tensor, right: Tensor, notes: tuple[str, ...], **conventions: Any) -> CircuitMatrix:
    from transformer_lens import FactoredMatrix

    matrix = FactoredMatrix(left, right)
    matrix.conventions, matrix.notes = conventions, notes
    return matrix


def is_bridge(model: Any) -> bool:
    return any(cls.__name__ == "TransformerBridge" for cls in type(model).__mro__)


def is_native(model: Any) -> bool:
    return is_bridge(model) and type(model.original_model).__name__ == "NativeModel"


def unwrap(module: Any) -> Any:
    """The module that a bridge component stands for."""
    return getattr(module, "original_component", module)


def uncompiled_model(model: Any) -> Any:
    """The model inside what `torch.compile` returns."""
    return vars(model).get("_modules", {}).get("_orig_mod", model) if hasattr(model, "__dict__") else model
