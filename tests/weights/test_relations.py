"""Maps between tokens in a head's OV circuit, and what may be called copying."""

import pytest
import torch
from models import Dense, close, differ, positivity, random_model, skip_if_offline, wired_induction

import tl_circuits as tlc
from tl_circuits.weights.copying import copies, is_positive

MONTHS = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


@pytest.mark.contract
def test_relation_scores_equal_the_dense_circuit(host):
    model = random_model(host=host, n_key_value_heads=2, d_vocab_out=30)
    named, d = [1, 2, 3, 7], Dense(model)
    pairs = [(1, 2), (2, 3), (3, 3), (1, 7), *((unpredicted, named[unpredicted % 4]) for unpredicted in range(30, 37))]
    expected = torch.zeros(2, 4, dtype=torch.float64)
    for head in torch.cartesian_prod(torch.arange(2), torch.arange(4)).tolist():
        ov = d.X @ d.OV(head) @ d.U
        expected[tuple(head)] = sum(named[ov[a, named].argmax()] == b for a, b in pairs) / len(pairs)
    close(tlc.relation_scores(model, pairs).tensor, expected)
    close(tlc.relation_scores(model, torch.tensor(pairs)).tensor, expected)
    assert len(expected.unique()) > 2


def successor_model():
    """L1H2 raises each token a little and the next one more. The other heads write nothing."""
    model = wired_induction()
    W_O = model.blocks[1].attn.W_O
    with torch.no_grad():
        W_O[2, :24] += 1.1 * W_O[2, :24].roll(-1, 0)
    return model


def test_a_wired_map_is_found_and_a_dead_head_scores_nothing():
    model = successor_model()
    scores = tlc.relation_scores(model, {token: token + 1 for token in range(3, 9)})
    assert scores.tensor.tolist() == [[0, 0, 0], [0, 0, 1]] and scores.top(1)["head"][0] == "L1H2"
    for step in (0, -1):
        assert not tlc.relation_scores(model, [(token, token + step) for token in range(3, 9)]).tensor[1, 2] > 0.2


@pytest.mark.parametrize(
    ("pairs", "message"),
    [([], "one or more pairs"), ("ab", "pairs"), ([1, 2], "pairs"), ([(1, 2, 3)], "pairs"), (3, "pairs")]
    + [([(1, 1)], "no rival"), ([(1, 99)], "out of range"), ([("a", "b")], "no tokenizer")],
)
def test_bad_pairs_are_refused(pairs, message):
    with pytest.raises(tlc.CircuitsError, match=message):
        tlc.relation_scores(random_model(1), pairs)


@pytest.mark.parametrize("positions", ["standard", "shortformer"])
def test_qk_eigenvalues_in_each_basis_are_those_of_the_circuit(positions):
    model, found = random_model(positions=positions, n_key_value_heads=2), []
    for options in (
        {},
        {"query": "unembedding"},
        {"key": "unembedding", "query_via": "L0H1"},
        {"query": "unembedding", "key": "unembedding"},
        {"query": "positions", "key": "positions"},
    ):
        found.append(tlc.qk_eigenvalues(model, **options).positivity.tensor[1, 3])
        close(found[-1], positivity(tlc.qk_circuit(model, "L1H3", **options).AB), 1e-6)
    differ(found[0], found[1])
    with pytest.raises(tlc.CircuitsError, match="no eigenvalues"):
        tlc.qk_eigenvalues(model, query="positions")
    with pytest.raises(tlc.CircuitsError, match="square"):
        tlc.qk_eigenvalues(random_model(d_vocab_out=30), query="unembedding")


@pytest.mark.download
def test_gpt2s_successor_head_is_found_and_not_said_to_copy():
    skip_if_offline("gpt2")
    model = tlc.load("gpt2", device="cpu")
    pairs = [(f" {a}", f" {b}") for names in (MONTHS, DAYS) for a, b in zip(names, names[1:], strict=False)]
    best, second = tlc.relation_scores(model, pairs).top(2).itertuples()
    assert best.head == "L9H1" and best.score > 0.85 and second.score < best.score / 2
    heads = tlc.copying_scores(model, ["L9H1", "L9H9"], max_sources=128).df
    assert is_positive(heads).all() and list(copies(heads)) == [False, True]
