"""On a large model, find the heads worth ablating with one `trace`, and ablate only those."""

from dataclasses import replace

import torch

from tl_circuits.circuits.sweep import ablation_sweep
from tl_circuits.circuits.tracing.trace import trace
from tl_circuits.core.heads import Head
from tl_circuits.model.view import View
from tl_circuits.passes.probes import repeated_tokens
from tl_circuits.results.scores import Scores

_PAIRS, _LENGTH = 12, 10


def leading_heads(view: View, count: int) -> list[Head]:
    """The heads that do most, for or against, to predict the last of some repeated tokens.

    The run is compared with one on other tokens that don't repeat.
    """
    length = min(_LENGTH, (view.n_ctx - 1) // 2)
    start = view.vocabulary.stated_start
    repeated, first, second = repeated_tokens(view.model, batch=3 * _PAIRS, length=length, start_token=start).chunk(3)
    unrepeated = torch.cat([first[:, : 1 + length], second[:, 1 + length :]], dim=1)
    graph = trace(
        view.model, repeated[:, :-1], unrepeated[:, :-1], target=repeated[:, -1], versus=unrepeated[:, -1], n_paths=0
    )
    heads = {str(head): head for head in view.heads.all()}
    ranked = graph.nodes.top(len(graph.nodes.tensor), by="size")["node"]
    return [heads[name] for name in ranked if name in heads][:count]


def screened_sweep(view: View, count: int) -> Scores:
    """`ablation_sweep` of the `count` leading heads. Every other head's change is NaN."""
    leaders = leading_heads(view, count)
    swept = ablation_sweep(view.model, heads=leaders, start_token=view.vocabulary.stated_start)
    note = (
        f"Only {len(leaders)} of the {len(view.heads.all())} heads were ablated. They were screened by tracing the "
        "difference between repeated and unrepeated tokens back to each head, which may miss a head that matters."
    )
    return replace(swept, title="Mean ablation of the leading heads", notes=(*swept.notes, note))
