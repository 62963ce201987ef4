"""Which part of a corpus an analysis measures on: never the part that `train` taught the model from."""

import torch

from tl_circuits.core.corpus import Corpus, Split, divide, fingerprint, whole
from tl_circuits.model.provenance import provenance
from tl_circuits.model.view import View

MEASURED_TOKENS = 2**16


def _was_trained_on(view: View, corpus: Corpus) -> bool:
    """Each run records its corpus. A model that was saved before runs did so is known by its token counts."""
    known, own = provenance(view.model), fingerprint(corpus)
    run = known.training
    while run:
        if run.get("corpus") == own:
            return True
        run = run.get("earlier", {})
    return known.counts is not None and torch.equal(known.counts.cpu(), divide(corpus)[0].counts(len(known.counts)))


def measured_part(view: View, corpus: Corpus) -> Split:
    """The held-out part. Only a small corpus that is new to the model is taken whole, since it has little to spare."""
    if len(corpus) <= MEASURED_TOKENS and not _was_trained_on(view, corpus):
        return whole(corpus)
    return divide(corpus)[1]
