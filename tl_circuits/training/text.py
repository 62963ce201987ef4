"""Text as the trainer sees it: windows of a corpus, with the curriculum's repeated tokens."""

import math
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from tl_circuits.core.corpus import as_corpus, divide, fingerprint
from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.batch import Batch
from tl_circuits.model.frequencies import check_predictable
from tl_circuits.model.hooks import suspended
from tl_circuits.model.library import Model
from tl_circuits.model.view import View
from tl_circuits.paper.in_context import in_context_score
from tl_circuits.training.recipe import Recipe

_HELD_OUT_TOKENS = 2**14


class Text:
    def __init__(self, corpus: Any, view: View, recipe: Recipe) -> None:
        corpus = as_corpus(corpus, view.vocabulary)
        self.recipe, self.length = recipe, view.n_ctx
        self.tokenizer = corpus.tokenizer if view.vocabulary.tokenizer is None else view.vocabulary.tokenizer
        vocabulary = replace(view.vocabulary, tokenizer=self.tokenizer)
        self.start, self.notes = vocabulary.start, vocabulary.start_notes
        check_predictable(view, corpus, "train")
        self.text, held_out = divide(corpus)
        if len(self.text) < self.length:
            raise CircuitsError(
                f"The corpus is too small: it has {len(self.text)} tokens to train on, and one context takes "
                f"{self.length}. Add text, or build the model with a smaller n_ctx."
            )
        recipe.check_enough(len(self.text), self.length)
        self.held_out = held_out.rows(self.length, self.start, _HELD_OUT_TOKENS)
        self.counts = self.text.counts(view.vocabulary.size)
        n_seen = int((self.counts > 0).sum())
        commonest = self.counts.argsort(descending=True, stable=True)[:n_seen].numpy()
        self.pool = commonest[commonest != self.start]
        if not len(self.pool):
            raise CircuitsError("The corpus holds nothing but the start token. Check its tokenizer.")
        self.identity = {"corpus": fingerprint(corpus)}
        self.record: dict[str, Any] = self.identity

    def batch(self, step: int, earlier_steps: int) -> tuple[Int[Tensor, "batch length+1"], None]:
        """A step's rows. All their predictions count."""
        pool = self.pool[: self.recipe.pool_size(step + earlier_steps)]
        return torch.from_numpy(self.recipe.rows(step, self.text, self.length, self.start, pool)), None

    def measure(self, model: Model, of_heads: dict[str, float]) -> dict[str, float]:
        """The history's figures, in the order of its columns."""
        loss = score = math.nan
        if self.held_out.shape[1] >= 3:
            with suspended(model):
                context = in_context_score(model, Batch.unpadded(self.held_out), positions=slice(None))
            loss, score = float(context.tensor.mean()), context.score
        return {"held_out_loss": loss, **of_heads, "in_context_score": score}
