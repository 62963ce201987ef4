"""Skip-trigram bugs on a model with several heads and norms, against counts and repairs made by hand."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from models import gain_and_bias, random_model, token_losses

import tl_circuits as tlc
from tl_circuits.core.corpus import Corpus, divide
from tl_circuits.paper.bugs import _classified

SOURCE, PAIRS, WINDOW = 1, [(2, 3), (4, 5), (6, 7), (8, 9), (10, 11)], 7
SEARCH = {"sources": SOURCE, "k": 30, "window": WINDOW, "max_tokens": 2000}


def paired_text(size):
    """Noise, except that with the source a little before it, each pair's first token is followed by its second."""
    weights = np.ones(size)
    weights[0], weights[2:12:2] = 0, 4
    text, out_of = np.random.default_rng(0).choice(size, p=weights / weights.sum(), size=40_000).tolist(), dict(PAIRS)
    for at in range(WINDOW, len(text) - 1):
        if text[at] in out_of and SOURCE in text[at - WINDOW : at]:
            text[at + 1] = out_of[text[at]]
    return torch.tensor(text)


@pytest.fixture(scope="module", params=["LN", "RMS"])
def found(request):
    model = random_model(1, norm=request.param)
    text = paired_text(model.cfg.d_vocab)
    return model, text, tlc.skip_trigram_bugs(model, text, n_random_sets=20, **SEARCH)


def saving_by_hand(model, rows, triples):
    """Take each triple's boost out of TransformerLens's own logits, using only its cache and raw weights."""
    with torch.no_grad():
        logits, cache = model.run_with_cache(rows)
        block, repaired = model.blocks[0], logits.clone()

        def without_bias(norm, x):
            return norm(x) - norm(torch.zeros_like(x))

        read = without_bias(block.ln1, cache["resid_pre", 0])
        final = cache["resid_post", 0]
        # A norm is linear once its scale is fixed, so find that map at each position.
        size = (final - final.mean(-1, keepdim=True) if model.cfg.normalization_type == "LN" else final).square()
        scale = (size.mean(-1, keepdim=True) + model.cfg.eps).sqrt()
        for triple in triples.itertuples():
            head = int(triple.head[3:])
            weights = cache["pattern", 0][:, head].tril(-1) * (rows == triple.source_id)[:, None]
            written = weights @ read @ model.W_V[0, head] @ model.W_O[0, head]
            if model.cfg.normalization_type == "LN":
                written = written - written.mean(-1, keepdim=True)
            effect = written / scale * gain_and_bias(model.ln_final)[0] @ model.W_U
            boost = effect[..., triple.out_id] - effect.mean(-1)
            repaired[..., triple.out_id] -= boost * (rows == triple.destination_id)
    return (token_losses(logits, rows) - token_losses(repaired, rows)).mean().item()


def test_costs_equal_repairs_made_by_hand(found):
    model, text, bugs = found
    rows = divide(Corpus(text, None))[1].rows(model.cfg.n_ctx, 0, SEARCH["max_tokens"])
    assert bugs.df["head"].nunique() > 1
    assert bugs.cost == pytest.approx(saving_by_hand(model, rows, bugs.df), rel=1e-4)
    assert bugs.cost != pytest.approx(saving_by_hand(model, rows, bugs.df[1:]), rel=1e-4)
    for row in (0, len(bugs.df) - 1):
        assert bugs.df["cost"][row] == pytest.approx(saving_by_hand(model, rows, bugs.df[row : row + 1]), rel=1e-4)


def test_bugs_are_crossed_and_the_text_had_the_chance_to_contradict_them(found):
    model, text, bugs = found
    training = text[: len(divide(Corpus(text, None))[0])].tolist()
    after_source = [
        (training[at], training[at + 1])
        for at in range(len(training) - 1)
        if SOURCE in training[max(0, at - WINDOW) : at]
    ]
    pairs, contexts = Counter(after_source), Counter(destination for destination, _ in after_source)
    for bug in bugs.df.itertuples():
        assert (bug.contexts, bug.count) == (contexts[bug.destination_id], pairs[bug.destination_id, bug.out_id])
        assert min(pairs[bug.destination_id, bug.true_out_id], pairs[bug.true_destination_id, bug.out_id]) >= 5
        true_rate = pairs[bug.true_destination_id, bug.out_id] / contexts[bug.true_destination_id]
        assert bug.count_if_true == pytest.approx(bug.contexts * true_rate) and bug.count < bug.count_if_true / 10
    assert len(bugs.df) > 1


def test_a_triple_that_had_no_chance_to_occur_is_no_bug():
    """Both never occur, at a bigram rate of 0. Only one had contexts enough for that to mean anything."""
    boosted = pd.DataFrame(
        [(2, 3, 1000, 500, True), (4, 5, 1000, 10, True), (2, 5, 1000, 0, False), (4, 3, 1000, 0, False)],
        columns=["destination_id", "out_id", "contexts", "count", "true"],
    )
    boosted = boosted.assign(head="L0H0", source_id=1, destination="", out="", row=range(4), rare=~boosted["true"])
    boosted["rate"] = boosted["count"] / boosted["contexts"]
    assert list(_classified(boosted, min_count=5)[0]["out_id"]) == [5, 3]
    assert list(_classified(boosted, min_count=20)[0]["out_id"]) == [3]


def test_random_sets_are_seeded_and_change_nothing_else(found):
    model, text, bugs = found
    again, other = (tlc.skip_trigram_bugs(model, text, n_random_sets=20, seed=seed, **SEARCH) for seed in (0, 1))
    assert len(bugs.random_costs) == 20 and bugs.random_costs == again.random_costs != other.random_costs
    plain = tlc.skip_trigram_bugs(model, text, **SEARCH)
    assert plain.random_costs == () and plain.cost == pytest.approx(bugs.cost)
