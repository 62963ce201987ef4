"""No summary says that a head copies on the strength of its eigenvalues alone."""

import pytest
import torch
from models import zero_model

import tl_circuits as tlc
from tl_circuits.weights.copying import copies


def one_head(ov):
    """A model whose only head has this OV circuit."""
    size = len(ov)
    model = zero_model(1, d_vocab=size, d_model=size, n_heads=1, d_head=size)
    with torch.no_grad():
        for matrix in (model.W_E, model.W_U, model.blocks[0].attn.W_V[0]):
            matrix.copy_(torch.eye(size))
        model.blocks[0].attn.W_O[0] = ov
    return model


@pytest.mark.parametrize(("later_tokens", "n_copying"), [(0, 1), (1.1, 0)])
def test_a_head_that_raises_other_tokens_more_is_not_said_to_copy(later_tokens, n_copying):
    """The circuit is triangular by blocks, so its eigenvalues don't feel what it does to the last six tokens."""
    ov = torch.eye(30)
    ov[:24, 24:] = later_tokens
    model, prompt = one_head(ov), torch.arange(1, 12)
    assert tlc.ov_eigenvalues(model).positivity.tensor.item() > 0.7
    (sentence,) = (finding for finding in tlc.report(model, prompt).findings if "copy" in finding)
    assert f": {n_copying} of 1. By the eigenvalues alone, it would be 1." in sentence
    explained = " ".join(tlc.explain(model, prompt, target=3).findings)
    assert "mostly positive" in explained and "copies" not in explained


def test_heads_that_are_known_to_copy_are_said_to(mini_2l, circuit):
    scores = tlc.copying_scores(mini_2l, [*circuit.heads, *circuit.previous_token_heads], max_sources=512).df
    assert set(scores["head"][copies(scores)]) == set(map(str, circuit.heads))
