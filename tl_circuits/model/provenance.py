"""What we know of a model that we built, trained or loaded, beyond its weights."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tl_circuits.model.library import Model

# An attribute survives `copy.deepcopy`, and stays out of the config and the state dict.
_ATTRIBUTE = "_tl_circuits_provenance"


@dataclass(frozen=True)
class Provenance:
    name: str | None = None
    counts: Tensor | None = None
    tokenizer: Any = None  # The corpus's, for a model built without one: TransformerLens can't take one later.
    training: dict[str, Any] = field(default_factory=dict)
    start_token: int | None = None  # If the user has stated one.


def provenance(model: Model) -> Provenance:
    return vars(model).get(_ATTRIBUTE) or Provenance()


def set_provenance(model: Model, known: Provenance) -> None:
    vars(model)[_ATTRIBUTE] = known
