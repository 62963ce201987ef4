"""Every analysis, and the trainer, on a second device: the stand-in always, and a GPU where there is one.

Each gives the CPU's answer and leaves it on the model's device. Each also makes no more transfers between the two for
more heads, more pieces or more training steps, since every transfer makes a GPU wait.
"""

import inspect
from collections import Counter
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import pytest
import stand_in
import torch
from models import SHAPE, close, random_model, random_tokens, sums

import tl_circuits as tlc
from tl_circuits.core import devices
from tl_circuits.model.support import read
from tl_circuits.passes.runner import Runner

TEXT = torch.randint(1, SHAPE["d_vocab"], (600,), generator=torch.Generator().manual_seed(0))
FEW_HEADS, MANY_HEADS = 2, 4
SMALL_TILE = 300  # So that each row of the input is a piece, and the vocabulary takes several.

DESIGNS = {
    "attention-only": {"positions": "rotary"},
    "MLPs": {"attn_only": False, "d_mlp": 9, "act_fn": "relu"},
}


def left_padded(tokens):
    mask = torch.arange(tokens.shape[1], device=tokens.device) >= torch.arange(4, device=tokens.device)[:, None] % 3
    return {"input_ids": tokens, "attention_mask": mask}


def hooked_logits(model, tokens, ablation):
    with ablation, torch.no_grad():
        return model(tokens)


def first_layer(model):
    return [(0, index) for index in range(model.cfg.n_heads)]


def edges_from_the_first_layer(model):
    return [("embed", head, "V") for head in first_layer(model)] + [(h, "logits", None) for h in first_layer(model)]


@cache
def twin_of(model):
    twin = new_model(model.W_E.device.type, "attention-only" if model.cfg.attn_only else "MLPs", model.cfg.n_heads)
    Runner(read(twin, length=SHAPE["n_ctx"]))
    return twin


def mean_logit(logits, tokens):
    return logits[:, -1].mean(-1)


# A name starts with the function that it covers. Each takes a model and tokens, and gives a result or a tensor.
ANALYSES = {
    "bigrams": lambda m, x: tlc.bigrams(m, corpus=TEXT),
    "bigrams, backward": lambda m, x: tlc.bigrams(m, [3, 4], direction="backward"),
    "skip_trigrams": lambda m, x: tlc.skip_trigrams(m, k=2, n_sources=3, corpus=TEXT),
    "skip_trigrams, by weights": lambda m, x: tlc.skip_trigrams(m, k=2, n_sources=3),
    "qk_circuit": lambda m, x: tlc.qk_circuit(m, "L1H1", key_via="L0H0").AB,
    "ov_circuit": lambda m, x: tlc.top_entries(tlc.ov_circuit(m, "L1H1"), 3)[0],
    "virtual_weights": lambda m, x: tlc.virtual_weights(m, "L0H0", "L1H1", "K").AB,
    "circuit_table": lambda m, x: tlc.circuit_table(m, "L1H1", "QK", [1, 2, 3], key_via="L0H0"),
    "ov_eigenvalues": lambda m, x: tlc.ov_eigenvalues(m).positivity,
    "qk_eigenvalues": lambda m, x: tlc.qk_eigenvalues(m, key_via="L0H1").positivity,
    "ov_eigenvectors": lambda m, x: tlc.ov_eigenvectors(m, "L0H1"),
    "copying_scores": lambda m, x: tlc.copying_scores(m),
    "relation_scores": lambda m, x: tlc.relation_scores(m, [(1, 2), (2, 3), (3, 3)]),
    "position_preferences": lambda m, x: tlc.position_preferences(m),
    "composition": lambda m, x: tlc.composition(m, "Q"),
    "residual_subspaces": lambda m, x: tlc.residual_subspaces(m),
    "repeated_tokens": lambda m, x: tlc.repeated_tokens(m),
    "head_scores": lambda m, x: tlc.head_scores(m, "induction"),
    "head_scores, from a cache": lambda m, x: tlc.head_scores(m, "previous_token", x, cache=m.run_with_cache(x)[1]),
    "attention": lambda m, x: tlc.attention(m, x),
    "in_context_score": lambda m, x: tlc.in_context_score(m, x),
    "ablate": lambda m, x: hooked_logits(m, x, tlc.ablate(m, first_layer(m), positions=[1, 4], freeze_patterns=x)),
    "ablate_edge": lambda m, x: hooked_logits(m, x, tlc.ablate_edge(m, first_layer(m), "L1H1", "K", reference=x)),
    "ablate_except": lambda m, x: hooked_logits(
        m, x, tlc.ablate_except(m, edges_from_the_first_layer(m), reference=x.flip(0))
    ),
    "patch": lambda m, x: tlc.patch(m, x, x.flip(0), target=3),
    "patch, into a head": lambda m, x: tlc.patch(m, x, x.flip(0), metric=mean_logit, into="L1H1", kind="K"),
    "ablation_sweep": lambda m, x: tlc.ablation_sweep(m, x),
    "ablation_sweep, of edges": lambda m, x: tlc.ablation_sweep(m, x, target="L1H0", kind="K"),
    "expand_logits": lambda m, x: tlc.expand_logits(m, x, versus=3).by("head"),
    "term_sources": lambda m, x: tlc.term_sources(m, x, "* -> L1H1"),
    "expand_attention": lambda m, x: tlc.expand_attention(m, x, "L1H1").by("key"),
    "scrambled": lambda m, x: tlc.scrambled(m, x),
    "evaluate": lambda m, x: tlc.evaluate(m, edges_from_the_first_layer(m), x, x.roll(1, 1), target=3),
    "trace": lambda m, x: tlc.trace(m, x, x.roll(1, 1), target=3, n_paths=2),
    "term_importance": lambda m, x: tlc.term_importance(m, x, split="head").split,
    "composition_importance": lambda m, x: tlc.composition_importance(m, x),
    "induction_circuit": lambda m, x: tlc.induction_circuit(m, threshold=0.01),
    "find_circuit": lambda m, x: tlc.find_circuit(m, x, x.roll(1, 1), target=3),
    "positivity_plane": lambda m, x: tlc.positivity_plane(m, "L0H1"),
    "table_fidelity": lambda m, x: tlc.table_fidelity(m, x),
    "skip_trigram_bugs": lambda m, x: tlc.skip_trigram_bugs(m, sums(), sources=range(1, 9), k=20, window=1),
    "track": lambda m, x: tlc.track({0: m, 5: twin_of(m)}, lambda step: tlc.head_scores(step, "previous_token", x)),
}
WITH_OPTIONS = {
    "head_scores, padded": lambda m, x: tlc.head_scores(m, "previous_token", left_padded(x), positions=[2, -1]),
    "in_context_score, padded": lambda m, x: tlc.in_context_score(m, left_padded(x), positions=slice(1, None)),
    "ablation_sweep, at positions": lambda m, x: tlc.ablation_sweep(m, x, positions=[2, 3], loss_positions=[4]),
    "patch, by position": lambda m, x: tlc.patch(m, x, x.flip(0), target=3, nodes=first_layer(m), by_position=True),
    "trace, by position": lambda m, x: tlc.trace(m, x, x.roll(1, 1), target=3, by_position=True, n_paths=0).positions,
    "expand_logits, from a cache": lambda m, x: tlc.expand_logits(m, x, position=-1, cache=m.run_with_cache(x)[1]),
    "expand_attention, padded": lambda m, x: tlc.expand_attention(m, left_padded(x), "L1H1", destination=-1),
}
ANALYSES |= WITH_OPTIONS
ATTENTION_ONLY = {"term_importance", "composition_importance", "skip_trigram_bugs"}

# These are made of the analyses above, and give several results each. Any that returns a `Report` belongs here.
PAGES = {
    "report": lambda m, x: tlc.report(m, x),
    "explain": lambda m, x: tlc.explain(m, x[0], corrupt=x[1], target=3),
}

# Plain `pytest` runs each analysis once. These have most to do with MLPs, so it runs them with MLPs.
QUICK_WITH_MLPS = {"ov_eigenvalues", "skip_trigrams", "ablate_except", "patch", "expand_logits", "trace"}
SLOWEST = {"induction_circuit", "find_circuit"}  # It leaves these, and the options, to `pytest -m exhaustive`.


def case(name, design):
    is_quick = name not in {*WITH_OPTIONS, *SLOWEST} and (design == "MLPs") == (name in QUICK_WITH_MLPS)
    return pytest.param(name, design, marks=[] if is_quick else pytest.mark.exhaustive)


CASES = [case(name, "attention-only") for name in ANALYSES]
CASES += [case(name, "MLPs") for name in ANALYSES if name not in ATTENTION_ONLY]


def new_model(device, design="attention-only", n_heads=MANY_HEADS, n_layers=2):
    options = DESIGNS[design] | {"n_heads": n_heads, "n_key_value_heads": n_heads // 2}
    return random_model(n_layers, dtype=torch.float32, device=device, **options)


@cache
def shared_model(*options):
    return new_model(*options)


def checked_model(*options):
    """One whose check is up to date, so that a count does not depend on which test came before."""
    model = shared_model(*options)
    Runner(read(model, length=SHAPE["n_ctx"]))
    return model


@contextmanager
def small_tiles(are_small=True):
    with patch.object(devices, "GPU_TILE", SMALL_TILE if are_small else devices.GPU_TILE):
        yield


@cache
def outcome(name, device, design, n_heads, in_pieces):
    """The analysis's tensor, and the transfers that it took."""
    model = checked_model(device, design, n_heads)
    if name == "track":
        twin_of(model)
    tokens = random_tokens(model, batch=4, length=7)
    with small_tiles(in_pieces), stand_in.counting() as transfers:
        answer = ANALYSES[name](model, tokens)
    return answer.tensor if isinstance(answer, tlc.Result) else answer, transfers


def growth(before: Counter, after: Counter, cause: str) -> str:
    """The lines that made more transfers, each followed by its callers."""
    lines = [f"With {cause}, {before.total()} transfers became {after.total()}:"]
    for transfer, _ in (after - before).most_common(12):
        lines.append(f"  {before[transfer]} -> {after[transfer]} {transfer.direction}, at {transfer.place}")
    return "\n".join(lines)


def check_no_growth(before: Counter, after: Counter, cause: str):
    assert before.total() > 0
    if after.total() > before.total():
        pytest.fail(growth(before, after, cause), pytrace=False)


def test_every_function_of_a_model_is_covered():
    functions = {name: getattr(tlc, name) for name in tlc.__all__ if inspect.isfunction(getattr(tlc, name))}
    takes_models = {"model", "models", "checkpoints"}
    needed = {name for name, function in functions.items() if takes_models & {*inspect.signature(function).parameters}}
    covered = {name.partition(",")[0] for name in ANALYSES | PAGES} | {"train", "save", "reproduce"}
    assert needed == covered


@pytest.mark.parametrize(("name", "design"), CASES)
def test_the_answer_is_the_cpus(name, design, second_device):
    answer, _ = outcome(name, second_device, design, MANY_HEADS, True)
    expected, _ = outcome(name, "cpu", design, MANY_HEADS, False)
    assert answer.device.type == second_device and expected.nan_to_num().any()
    close(answer, expected, 1e-3)


@pytest.mark.stand_in
@pytest.mark.parametrize(("name", "design"), CASES)
def test_transfers_do_not_grow_with_heads_or_pieces(name, design):
    """Two searches wait for the device at each round, and the data decide how many rounds they take.

    `trace`'s search for paths takes at most one for each step of a path, so it is left out here. `find_circuit` takes
    one for each size that it tries, which can grow as the logarithm of the edges, so here only its pieces change.
    test_deferred_checks.py holds the first to its bound, and each round of the second to a fixed count.
    """

    def transfers_of(n_heads, in_pieces):
        _, transfers = outcome(name, stand_in.NAME, design, n_heads, in_pieces)
        return Counter(
            {key: count for key, count in transfers.items() if not key.place.startswith("circuits/tracing/largest.py")}
        )

    least = transfers_of(MANY_HEADS if name == "find_circuit" else FEW_HEADS, False)
    most = transfers_of(MANY_HEADS, True)
    if most.total() > least.total():
        between = transfers_of(MANY_HEADS, False)
        causes = growth(least, between, "more heads"), growth(between, most, "more pieces")
        pytest.fail("\n".join(causes), pytrace=False)


@pytest.mark.stand_in
@pytest.mark.parametrize("design", DESIGNS)
def test_transfers_do_not_grow_in_a_models_first_check(design):
    def transfers_of(n_heads, in_pieces):
        model = new_model(stand_in.NAME, design, n_heads)
        with small_tiles(in_pieces), stand_in.counting() as transfers:
            read(model)
        return transfers

    check_no_growth(transfers_of(FEW_HEADS, False), transfers_of(MANY_HEADS, True), "more heads and pieces")


@pytest.mark.stand_in
def test_a_transfer_for_each_piece_is_caught_and_named():
    def transfers_of(in_pieces):
        model = checked_model(stand_in.NAME, "attention-only", FEW_HEADS)
        with small_tiles(in_pieces), stand_in.counting() as transfers:
            for part in devices.tiles(*model.W_E.shape, model.W_E.device):
                model.W_E[part].sum().item()
        return transfers

    with pytest.raises(pytest.fail.Exception, match="1 -> 3 to the CPU"):
        check_no_growth(transfers_of(False), transfers_of(True), "more pieces")


@pytest.mark.exhaustive
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("name", PAGES)
def test_a_page_has_the_cpus_results(name, design, second_device):
    models = (checked_model(device, design, FEW_HEADS) for device in (second_device, "cpu"))
    page, expected = (PAGES[name](model, random_tokens(model)) for model in models)
    assert page.results.keys() == expected.results.keys() and "<table" in page.html()
    for key, result in page.results.items():
        assert result.tensor.device.type == second_device, key
        if not result.tensor.is_complex():  # Eigenvalues of one size come in either order.
            close(result.tensor, expected.results[key].tensor, 1e-3)


@pytest.mark.exhaustive
def test_reproduce_finds_what_the_cpu_does(second_device):
    def findings(device):
        return tlc.reproduce([new_model(device, n_heads=FEW_HEADS, n_layers=n) for n in range(3)], TEXT.repeat(5))

    found, expected = findings(second_device), findings("cpu")
    assert found.tensor.device.type == second_device
    assert found.df[["ours", "holds"]].equals(expected.df[["ours", "holds"]])


def test_a_model_is_saved_from_a_device_and_loaded_onto_it(second_device, tmp_path):
    model, on_cpu = (tlc.attn_only(**SHAPE, device=device) for device in (second_device, "cpu"))
    loaded = tlc.load(tlc.save(model, tmp_path / "model"), device=second_device)
    logits = loaded(random_tokens(loaded))
    assert logits.device.type == second_device
    close(logits, on_cpu(random_tokens(on_cpu)), 1e-4)


CORPORA = {
    "text": {"corpus": TEXT},
    "rows": {"corpus": TEXT.view(-1, 6), "loss_positions": [2, 3]},
}


def trained(device, corpus, steps):
    """A model that is measured only before its first step and after its last, with its history and transfers."""
    model = tlc.attn_only(**SHAPE, device=device)
    with stand_in.counting() as transfers:
        history = tlc.train(model, **CORPORA[corpus], steps=steps, batch_size=4, bfloat16=False)
    return model, history, transfers


@pytest.mark.parametrize("corpus", CORPORA)
def test_training_ends_where_the_cpus_does(corpus, second_device):
    (model, history, _), (on_cpu, expected, _) = (trained(device, corpus, 4) for device in (second_device, "cpu"))
    assert model.W_E.device.type == history.tensor.device.type == second_device
    assert history.tensor[0] != history.tensor[-1]
    close(history.tensor, expected.tensor, 1e-3)
    close(model.W_O, on_cpu.W_O, 1e-3)


@pytest.mark.stand_in
@pytest.mark.parametrize("corpus", CORPORA)
def test_transfers_do_not_grow_with_the_steps_between_measurements(corpus):
    few, many = (trained(stand_in.NAME, corpus, steps)[2] for steps in (3, 9))
    check_no_growth(few, many, "more steps")
