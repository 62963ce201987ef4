"""A claim's verdict."""

from dataclasses import dataclass
from typing import NamedTuple

from tl_circuits.model.build import attn_only
from tl_circuits.model.library import Model
from tl_circuits.model.view import View


class Measured(NamedTuple):
    figures: str
    clears_bar: bool


@dataclass(frozen=True, kw_only=True)
class Verdict:
    claim: str
    paper: str
    bar: str
    ours: Measured
    control_name: str
    control: Measured

    def row(self) -> dict[str, str | bool]:
        return {
            "claim": self.claim,
            "paper": self.paper,
            "ours": self.ours.figures,
            "bar": self.bar,
            # A bar that the control clears too shows nothing.
            "holds": bool(self.ours.clears_bar and not self.control.clears_bar),
            "control": f"{self.control_name}: {self.control.figures}",
            "control_fails": not self.control.clears_bar,
        }


def untrained_like(model: Model) -> Model:
    view = View(model)
    return attn_only(
        view.heads.n_layers,
        d_model=view.d_model,
        n_heads=view.heads.n_heads,
        d_head=model.cfg.d_head,
        n_ctx=view.n_ctx,
        d_vocab=view.vocabulary.size,
        tokenizer=view.vocabulary.tokenizer,
        start_token=view.vocabulary.start,
        device=view.device,
    )
