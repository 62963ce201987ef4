"""Private: one adapter for each class of TransformerLens model. Each yields the same plain blocks."""

from collections.abc import Callable

from torch import Tensor

from tl_circuits.model.adapters.base import Adapter
from tl_circuits.model.adapters.bridges import HuggingFaceAdapter, NativeAdapter
from tl_circuits.model.adapters.hooked import HookedAdapter
from tl_circuits.model.library import Model, is_bridge, is_native


def adapter_for(model: Model, take: Callable[[Tensor], Tensor]) -> Adapter:
    if not is_bridge(model):
        return HookedAdapter(model, take)
    return NativeAdapter(model, take) if is_native(model) else HuggingFaceAdapter(model, take)
