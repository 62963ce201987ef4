"""Which tokens a model was trained on, and how common each is."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_circuits.core.corpus import Corpus, whole
from tl_circuits.core.devices import CPU, generator, tiles
from tl_circuits.core.errors import CircuitsError, check_count
from tl_circuits.core.norms import centre
from tl_circuits.host.hooks import suspended
from tl_circuits.host.provenance import provenance
from tl_circuits.host.view import View

_LARGE_VOCABULARY = 10_000  # Smaller vocabularies are fitted to their text, and have no glitch tokens.
_NEVER_PREDICTED = 0.05  # Of the median token's probability.


def trained_tokens(view: View) -> Bool[Tensor, " vocab"]:
    """On the CPU: tokens with a count or, lacking counts, an embedding over a tenth of the median size."""
    counts = provenance(view.model).counts
    if counts is not None:
        return counts.to(CPU) > 0
    parts = tiles(view.vocabulary.size, view.d_model, view.device)
    rows = (view.take(view.raw_W_E[part]) for part in parts)
    sizes = torch.cat([(centre(x) if view.final_norm.centres else x).norm(dim=1) for x in rows]).to(CPU)
    trained = sizes >= sizes.median() / 10
    if view.vocabulary.tokenizer is not None:
        trained[len(view.vocabulary.tokenizer) :] = False
    return trained


def ordinary_tokens(view: View) -> Int[Tensor, " n"]:
    """On the CPU: the trained tokens that are not special, which is what random probes draw from."""
    usable = trained_tokens(view)
    special = [view.vocabulary.start, *getattr(view.vocabulary.tokenizer, "all_special_ids", ())]
    usable[torch.tensor([id for id in special if id < len(usable)], dtype=torch.long, device=CPU)] = False
    if not usable.any():
        raise CircuitsError(f"{view.name} has no trained token but its start token. Use a larger vocabulary.")
    return usable.nonzero()[:, 0]


@dataclass(frozen=True)
class Frequencies:
    p: Float[Tensor, " vocab"]  # 0 for an untrained token.
    origin: str

    def commonest(self, limit: int | None = None) -> Int[Tensor, " n"]:
        """The ids of the trained tokens, or of the `limit` commonest, in rising order."""
        if limit is not None:
            check_count("max_vocabulary", limit)
        ids = (self.p > 0).nonzero()[:, 0]
        return ids[self.p[ids].argsort(descending=True, stable=True)[:limit]].sort().values


def frequencies(view: View, corpus: Corpus | None = None) -> Frequencies:
    trained, counts = trained_tokens(view), provenance(view.model).counts
    if corpus is not None:
        counts, origin = whole(corpus).counts(view.vocabulary.size), "counted in the corpus"
    elif counts is not None:
        origin = "counted in training"
    elif view.vocabulary.tokenizer is not None and view.vocabulary.size >= _LARGE_VOCABULARY:
        counts, origin = _predicted(view), "estimated from the model's mean prediction on random tokens"
    else:
        counts, origin = trained, "taken as uniform"
    weights = counts.to(CPU).double() * trained
    if not weights.any():
        raise CircuitsError("The corpus holds no token that the model was trained on. Check its tokenizer.")
    return Frequencies(view.take(weights / weights.sum()), origin)


def _predicted(view: View) -> Float[Tensor, " vocab"]:
    """A model has learnt never to predict the tokens that it never saw, whatever their embeddings' size."""
    pool = ordinary_tokens(view)
    tokens = pool[torch.randint(len(pool), (8, min(32, view.n_ctx)), generator=generator(0), device=CPU)]
    tokens[:, 0] = view.vocabulary.start
    # Half precision can move the logits by whole nats.
    with suspended(view.model), view.in_float32():
        logits = view.run(tokens.to(view.device))
    p = view.take(logits).softmax(-1).mean((0, 1))
    return p * (p > p.median() * _NEVER_PREDICTED)
