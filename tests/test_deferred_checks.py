"""Checks are read together, so that a GPU does not wait for each. A failure in a late piece or case still counts."""

import pytest
import stand_in
import torch
from models import close, differ, random_model, random_tokens
from test_device import FEW_HEADS, MANY_HEADS, check_no_growth, checked_model, small_tiles
from test_engine import MLPS
from tl_circuits.circuits.faithfulness import Pairs
from tl_circuits.passes.measures import Answer
from tl_circuits.passes.pairs import read_pairs
from tl_circuits.passes.replay import Replay
from tl_circuits.passes.shortcut import Shortcut

import tl_circuits as tlc
from tl_circuits.model.parts.attention import Attention
from tl_circuits.model.support import read

HELD_PATTERNS = "tl_circuits.paths.frozen._HELD_PATTERNS"


def wrong_on_row(row, function):
    """A method whose stream is wrong, but only for a piece that holds this row."""

    def method(runner, *arguments):
        stream = function(runner, *arguments)
        return stream.roll(1, -1) if (runner.batch.tokens == row).all(1).any() else stream

    return method


@pytest.mark.parametrize("row", [0, 2])
@pytest.mark.parametrize("way", ["our blocks", "replayed layers"])
def test_a_sweep_takes_a_slower_way_if_a_quick_one_is_wrong_on_any_piece(way, row, monkeypatch):
    model = random_model(**MLPS)
    clean, corrupt = random_tokens(model), random_tokens(model, seed=1)

    def patched():
        return tlc.patch(model, clean, corrupt, target=3, nodes=["L0H1", "MLP1"]).tensor

    expected = patched()
    monkeypatch.setattr("tl_circuits.passes.measures.tiles", lambda n, *_: range(n))
    if way == "our blocks":
        begin = Shortcut.__init__

        def noting_rows(shortcut, run):
            shortcut.batch = run.batch
            begin(shortcut, run)

        monkeypatch.setattr(Shortcut, "__init__", noting_rows)
        monkeypatch.setattr(Shortcut, "_record", wrong_on_row(clean[row], Shortcut._record))
    else:
        monkeypatch.setattr("tl_circuits.passes.sweeper.can_take_shortcut", lambda view: False)
        monkeypatch.setattr(Replay, "_final_stream", wrong_on_row(clean[row], Replay._final_stream))
    close(patched(), expected)

    # The control: with the check ignored, the fault does reach the answer.
    always = property(lambda self: torch.tensor(True), lambda self, verdict: None)
    monkeypatch.setattr(Shortcut if way == "our blocks" else Replay, "is_faithful", always, raising=False)
    differ(patched(), expected)


@pytest.mark.parametrize(("first_bad_pass", "n_passes"), [(0, 2), (4, 5)])
def test_a_sweep_of_edges_is_refused_whichever_pass_is_edited(first_bad_pass, n_passes):
    """There is an unchanged pass, and then one for each of four heads. An early fault is not kept waiting."""
    model = random_model()
    tokens = random_tokens(model)
    finished = []
    model.add_hook("blocks.1.hook_resid_post", lambda x, hook: finished.append(True))
    model.add_hook("blocks.1.ln1.hook_normalized", lambda x, hook: x / 2 if len(finished) >= first_bad_pass else x)
    with pytest.raises(tlc.CircuitsError, match="Q input of layer 1 differs"):
        tlc.ablation_sweep(model, tokens, mode="zero", target="L1H0", kind="Q")
    assert len(finished) == n_passes
    # The user's own passes are again checked at once.
    with tlc.ablate_edge(model, "L0H0", "L1H0", "Q"), pytest.raises(tlc.CircuitsError, match="Q input"):
        model(tokens)


def test_patterns_that_cannot_be_made_again_are_held_after_all(monkeypatch):
    model = random_model()
    tokens = random_tokens(model)
    expected, remade = tlc.term_importance(model, tokens).tensor, Attention.pattern

    def wrong_in_the_last_piece(attention, stream):
        return remade(attention, stream.roll(1, -1) if len(stream) == 1 else stream)

    monkeypatch.setattr("tl_circuits.passes.runs.tiles", lambda n, *_: [slice(0, 2), slice(2, n)])
    monkeypatch.setattr(HELD_PATTERNS, 0)
    monkeypatch.setattr(Attention, "pattern", wrong_in_the_last_piece)
    close(tlc.term_importance(model, tokens).tensor, expected)
    monkeypatch.setattr("tl_circuits.paths.frozen.first_fault", lambda gaps: None)
    differ(tlc.term_importance(model, tokens).tensor, expected)


def transfers_of(analysis, model, in_pieces):
    tokens = random_tokens(model, batch=4, length=9)
    with small_tiles(in_pieces), stand_in.counting() as transfers:
        analysis(model, tokens)
    return transfers


@pytest.mark.stand_in
@pytest.mark.parametrize("way", ["replayed layers", "whole passes", "remade patterns"])
def test_transfers_do_not_grow_in_the_slower_ways(way, monkeypatch):
    monkeypatch.setattr("tl_circuits.passes.sweeper.can_take_shortcut", lambda view: False)
    monkeypatch.setattr(HELD_PATTERNS, 0)

    def analysis(model, tokens):
        if way == "remade patterns":
            return tlc.expand_logits(model, tokens)
        with model.hooks([("hook_embed", lambda x, hook: None)] if way == "whole passes" else []):
            return tlc.patch(model, tokens[:2], tokens[2:], target=3, into="L1H1", kind="K")

    few, many = (checked_model(stand_in.NAME, "attention-only", n_heads) for n_heads in (FEW_HEADS, MANY_HEADS))
    check_no_growth(transfers_of(analysis, few, False), transfers_of(analysis, many, True), "more heads and pieces")


@pytest.mark.stand_in
@pytest.mark.parametrize("n_heads", [FEW_HEADS, MANY_HEADS])
def test_the_search_for_paths_waits_at_most_once_for_each_step_of_a_path(n_heads):
    model = checked_model(stand_in.NAME, "MLPs", n_heads)
    transfers = transfers_of(lambda m, x: tlc.trace(m, x, x.roll(1, 1), target=3), model, False)
    in_search = sum(n for transfer, n in transfers.items() if "largest.py" in transfer.place)
    assert 2 <= in_search <= len(["L0", "MLP0", "L1", "MLP1", "logits"])


@pytest.mark.stand_in
def test_trying_one_size_of_circuit_takes_no_more_transfers_for_more_heads_or_pieces():
    def try_one(model, tokens):
        view = read(model)
        clean, corrupt = read_pairs(view, tokens, tokens.roll(1, 1))
        Pairs(Answer(view, clean, 3, None), corrupt).kept_values([view.wiring.edges()[::2]])

    few, many = (checked_model(stand_in.NAME, "attention-only", n_heads) for n_heads in (FEW_HEADS, MANY_HEADS))
    check_no_growth(transfers_of(try_one, few, False), transfers_of(try_one, many, True), "more heads and pieces")
