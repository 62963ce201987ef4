"""Skip-trigram bugs, and what they cost.

A head stores `f(source, destination) * g(source, out)`. If it boosts `keep ... in -> mind` and
`keep ... at -> bay`, it must also boost `keep ... in -> bay`.

A boosted triple is *true* if the training text has it three standard deviations more often than the bigram
rate predicts. It is a *bug* if its destination and its out each belong to a true triple of that source, and
yet the text has it at no more than half the bigram rate, and at under a tenth of the rate
of the true triple with that out.

Its *cost* is the fall in held-out loss when the head's direct contribution from that source to that out's
logit is removed at that destination, with all else unchanged.
"""

from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from tl_circuits.core.batch import Batch
from tl_circuits.core.corpus import Corpus, as_corpus, divide
from tl_circuits.core.devices import CPU, vocabulary_tiles
from tl_circuits.core.errors import CircuitsError, check_count
from tl_circuits.core.heads import HeadsLike, parse_head
from tl_circuits.core.ngrams import TripleCounts
from tl_circuits.core.norms import soft_capped
from tl_circuits.core.statistics import TokenMean
from tl_circuits.core.vocabulary import Token, TokensLike
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.checks import output_gap, refuse_unless_close
from tl_circuits.host.frequencies import check_predictable
from tl_circuits.host.hooks import hook_name
from tl_circuits.host.runs import Run
from tl_circuits.host.support import EVERY_PART, read
from tl_circuits.host.view import View
from tl_circuits.results.tables import SkipTrigramBugs, columns_of
from tl_circuits.weights.skip_trigrams import ROLES, TRIPLE_LABEL, counted, search


def _crossed(table: pd.DataFrame, counts: TripleCounts, min_count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The bugs, and the true triples that force them."""
    deviation = np.sqrt(counts.expected * (1 - counts.bigram_rate))
    table = table.drop(columns=["effect", "kind", "logit_effect"], errors="ignore").assign(
        count=counts.count,
        contexts=counts.contexts,
        lift=counts.lift,
        rate=counts.count / np.maximum(counts.contexts, 1),
        true=(counts.count >= min_count) & (counts.count > counts.expected + 3 * deviation),
        unhelped=counts.count <= counts.expected / 2,
    )
    table = table[(table["qk"] > 0) & (table["ov"] > 0)].reset_index(names="row")
    true, bugs = table[table["true"]].sort_values("rate", ascending=False), table[table["unhelped"]]
    for shared, other in (("destination", "out"), ("out", "destination")):
        keys = ["head", "source_id", f"{shared}_id"]
        partner = true.drop_duplicates(keys)[[*keys, other, f"{other}_id", "rate", "row"]]
        names = {
            other: f"true_{other}",
            f"{other}_id": f"true_{other}_id",
            "rate": f"{shared}_rate",
            "row": f"{shared}_row",
        }
        bugs = bugs.merge(partner.rename(columns=names), on=keys)
    bugs = bugs[bugs["rate"] < bugs["out_rate"] / 10]
    forcing = true[true["row"].isin([*bugs["destination_row"], *bugs["out_row"]])]
    internal = ["row", "rate", "true", "unhelped", "destination_rate", "destination_row", "out_rate", "out_row"]
    bugs = bugs[[*table.columns, *bugs.columns.drop(table.columns)]]  # Some pandas reorder an empty merge.
    return bugs.drop(columns=internal).sort_values("head", kind="stable"), forcing.sort_values("head", kind="stable")


class _Repair:
    """Takes triples, sorted by head, out of the logits."""

    def __init__(self, view: View, triples: pd.DataFrame) -> None:
        ids = torch.tensor(triples[[f"{role}_id" for role in ROLES]].to_numpy(int), device=CPU).to(view.device)
        self.sources, self.destinations, self.outs = ids.T
        self.cap = view.unembedding.soft_cap
        directions = view.unembedding.directions(self.outs) - view.unembedding.mean_direction
        self.heads = []
        for name, rows in triples.groupby("head").indices.items():
            (layer, head), part = parse_head(name), slice(rows[0], rows[-1] + 1)
            attention = view.attention(layer)
            reader = attention.V.W[head] @ (attention.W_O[head] @ directions[part].T)
            self.heads.append((layer, head, part, reader))

    def boosts(
        self, tokens: Tensor, patterns: dict[int, Tensor], scaled: dict[int, Tensor]
    ) -> Float[Tensor, "n triple"]:
        """What each triple adds to its out's logit at each position, before the final norm's scale."""
        boosts = []
        for layer, head, part, reader in self.heads:
            moved = scaled[layer] @ reader * (tokens[..., None] == self.sources[part])
            boosts.append(patterns[layer][:, head].tril(-1) @ moved * (tokens[..., None] == self.destinations[part]))
        return torch.cat(boosts, -1)[:, :-1].flatten(0, 1)

    def savings(self, uncapped: Tensor, log_p: Tensor, targets: Tensor, boosts: Tensor) -> tuple[Tensor, Tensor]:
        """The fall in loss at each position with all triples repaired, and in total for each alone."""
        repaired = soft_capped(uncapped.index_add(1, self.outs, -boosts), self.cap)
        together = cross_entropy(repaired, targets, reduction="none")
        if self.cap is not None:
            own = uncapped[:, self.outs]
            boosts = soft_capped(own, self.cap) - soft_capped(own - boosts, self.cap)
        alone = (log_p[:, self.outs].exp() * (-boosts).expm1()).clamp(min=-1 + 1e-7).log1p()
        alone += boosts * (targets[:, None] == self.outs)
        return -log_p.gather(1, targets[:, None])[:, 0] - together, -alone.sum(0)


def _costs(run: Run, bugs: pd.DataFrame, forcing: pd.DataFrame) -> tuple[Tensor, Tensor, Tensor]:
    """The joint costs of the bugs and of the control, their errors, and each bug's own cost."""
    view, repairs, joint = run.view, [_Repair(run.view, bugs), _Repair(run.view, forcing)], TokenMean()
    layers = {layer: view.attention(layer) for layer, *_ in repairs[0].heads}
    names = [hook_name(kind, layer) for layer in layers for kind in ("pattern", "resid_pre", "attn_out")]
    last, each, gaps = hook_name("resid_post", view.heads.n_layers - 1), view.unembedding.b.new_zeros(len(bugs)), []
    for piece in run.pieces("Costing bugs"):
        seen, patterns, scaled = piece.named([*names, last]), {}, {}
        for layer, attention in layers.items():
            pattern, stream, output = (seen[hook_name(kind, layer)] for kind in ("pattern", "resid_pre", "attn_out"))
            z = pattern @ attention.project("V", attention.norm(stream))
            gaps.append(output_gap(layer, attention, z, output, run.rounding))
            patterns[layer] = pattern / attention.output_norm.scale(attention.summed(z))[:, None]
            scaled[layer] = stream / attention.norm.scale(stream)
        gaps += piece.output_gaps(seen[last])
        final, targets = seen[last][:, :-1].flatten(0, 1), piece.batch.targets.flatten()
        scale = view.final_norm.scale(final)
        boosts = [repair.boosts(piece.batch.tokens, patterns, scaled) / scale for repair in repairs]
        saved = final.new_empty(2, len(final))
        for part in vocabulary_tiles(len(final), view.vocabulary.size, view.device):
            uncapped = view.unembedding.uncapped(final[part] / scale[part])
            log_p = soft_capped(uncapped, view.unembedding.soft_cap).log_softmax(1)
            saved[0, part], alone = repairs[0].savings(uncapped, log_p, targets[part], boosts[0][part])
            saved[1, part] = repairs[1].savings(uncapped, log_p, targets[part], boosts[1][part])[0]
            each += alone
        joint.add(saved.view(2, *piece.batch.targets.shape), piece.batch.predicts)
    refuse_unless_close(gaps, "the costs would be wrong")
    return *joint.result(), each / run.batch.predicts.sum()


@analysis
def skip_trigram_bugs(
    model: Any,
    corpus: Corpus | Tensor,
    *,
    heads: HeadsLike | None = None,
    sources: TokensLike | None = None,
    k: int = 8,
    n_sources: int = 50,
    min_count: int = 5,
    window: int | None = None,
    max_tokens: int = 50_000,
    max_vocabulary: int | None = None,
    start_token: Token | None = None,
) -> SkipTrigramBugs:
    """The crossed triples that heads must boost and the corpus contradicts, with their cost in nats a token.

    A row `source ... destination -> out` is forced by `source ... destination -> true_out` and
    `source ... true_destination -> out`. The search covers what `skip_trigrams` lists for the same options,
    by default in layer 0, so the total is for those bugs alone. A true triple must occur `min_count` times.
    Bugs are found in the corpus's training part, and costed on up to `max_tokens` of its held-out part.
    `start_token` is as in `skip_trigrams`.
    """
    view = read(model, *EVERY_PART).starting_with(start_token)
    view.heads.need_layers(1, "skip_trigram_bugs")
    check_count("min_count", min_count)
    check_count("max_tokens", max_tokens)
    text = as_corpus(corpus, view.vocabulary)
    check_predictable(view, text, "skip_trigram_bugs")
    training, held_out = divide(text)
    if len(held_out) < 2:
        raise CircuitsError(f"The corpus is too small to hold text out: it has {len(text)} tokens. Add more.")
    heads = view.heads.all()[: view.heads.n_heads] if heads is None else heads
    table = search(view, heads, (sources, None, None), text, k=k, n_sources=n_sources, max_vocabulary=max_vocabulary)
    bugs, forcing = _crossed(table.df, counted(view, table.df, training, window), min_count)
    costs, errors, each = torch.zeros(2, device=CPU), torch.zeros(2, device=CPU), table.tensor.new_zeros(0)
    if len(bugs):
        rows = held_out.rows(min(view.n_ctx, 128), view.vocabulary.start, max_tokens)
        costs, errors, each = _costs(Run.of(view, Batch.unpadded(rows)), bugs, forcing)
    frame = bugs.assign(cost=each.cpu().numpy()).sort_values("cost", ascending=False, ignore_index=True)
    return SkipTrigramBugs(
        title="Skip-trigram bugs",
        tensor=columns_of(frame, "cost", each),
        cost=float(costs[0]),
        cost_error=float(errors[0]),
        control_cost=float(costs[1]),
        control_error=float(errors[1]),
        conventions=table.conventions,
        notes=table.notes + ("No skip-trigram bugs were found among these sources.",) * (len(bugs) == 0),
        _frame=frame,
        _value="cost",
        _unit="cost (nats a token)",
        _label=TRIPLE_LABEL,
        _of="triple",
    )
