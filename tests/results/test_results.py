"""The face that all results share, on every device, and the errors that users meet."""

import gc
import html
import json
import pickle
import weakref

import pandas as pd
import pytest
import torch
from analyses import RESULTS, TEXT
from models import SHAPE, NoStrayTensors, close, random_tokens, small_model

import tl_circuits as tlc
from tl_circuits.core.text import visible


@pytest.mark.parametrize("name", [*RESULTS, "spectrum", "history"])
def test_every_result_has_the_same_face(name, tmp_path):
    others = {"spectrum": lambda m, x: tlc.ov_eigenvalues(m), "history": lambda m, x: tlc.train(m, TEXT, steps=2)}
    model = small_model()
    result, alive = (RESULTS | others)[name](model, random_tokens(model)), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None and isinstance(result, tlc.Result) and not result.tensor.requires_grad
    assert 0 < len(result.top(2)) == min(2, len(result.df)) and pickle.loads(pickle.dumps(result)).df.equals(result.df)
    assert len(repr(result).splitlines()) < 20 and html.escape(result.title) in result._repr_html_()
    figure = result.plot()
    layout, traces = figure.layout, figure.data
    assert layout.title.text and layout.yaxis.title.text and any(axis.title.text for axis in figure.select_xaxes())
    saved = json.loads(result.save(tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    assert list(saved["conventions"]) == list(result.conventions) and saved["notes"] == list(result.notes)
    assert len(saved["rows"]) == len(pd.read_csv(result.save(tmp_path / "result.csv"))) == len(result.df)
    assert any(trace.hovertemplate or trace.hovertext is not None for trace in traces)
    with pytest.raises(AttributeError):
        result.tensor = None


def test_signed_scales_are_centred_on_zero():
    model = small_model()
    assert tlc.composition(model, "K").plot().data[0].zmid == 0
    assert tlc.head_scores(model, "induction").plot().data[0].zmin == 0


def test_a_score_from_0_to_1_is_drawn_on_that_range_but_a_difference_is_not():
    scores = tlc.head_scores(small_model(), "induction")
    assert scores.plot().data[0].zmax == 1 and (scores - scores).plot().data[0].zmax is None


def test_ablation_and_circuits_on_a_second_device(second_device):
    device = second_device

    def outputs(model):
        tokens = random_tokens(model)
        with tlc.ablate(model, "L0H1", positions=[1, 4], freeze_patterns=tokens.cpu()):
            logits = model(tokens)
        return logits, tlc.top_entries(tlc.qk_circuit(model, "L1H1", key_via="L0H0", offset=2), 2)[0]

    for ours, expected in zip(outputs(small_model(device=device)), outputs(small_model()), strict=True):
        assert ours.device.type == device
        close(ours, expected, 1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RESULTS)
def test_no_tensor_is_made_on_the_default_device(name):
    model = small_model()
    tokens = random_tokens(model)
    with torch.device("meta"), NoStrayTensors():
        with pytest.raises(AssertionError, match="lacks device="):
            torch.ones(1)
        assert RESULTS[name](model, tokens).tensor.device.type == "cpu"


@pytest.mark.parametrize(
    ("token", "shown"),
    [
        (" a", "␣a"),
        ("\n", "↵"),
        ("\t\r", "⇥␍"),
        ("\n" + " " * 7, "↵␣×7"),
        (" " * 8, "␣×8"),
        ("\x1b[2J", r"\x1b[2J"),
        ("\u202e", r"\u202e"),
        ("\xa0", r"\xa0"),
        ("", "∅"),
        ("#" + "=" * 32, "#=×32"),
        ("00000000", "00000000"),
        ("<b>", "<b>"),
        ("é語", "é語"),
    ],
)
def test_the_formatter_makes_tokens_visible(token, shown):
    assert visible(token) == shown


def test_tokens_stay_text(marked_up_model):
    tokens = ["<b>", "</script>", "&amp;", "\n", " ", r"\xe2", "\x1b"]
    for result in (
        tlc.skip_trigrams(marked_up_model, "L0H0", sources=tokens, k=1),
        tlc.bigrams(marked_up_model, tokens, k=1),
    ):
        page = result._repr_html_()
        for token in tokens:
            assert visible(token) in repr(result) and f"<td>{html.escape(visible(token))}</td>" in page
        assert "</script>" not in page and "\x1b" not in repr(result)
        assert not any("<" in label for label in result.plot().layout.yaxis.ticktext)
    assert tlc.attention(marked_up_model, "</script><b>").html().count("</script>") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: tlc.ov_circuit(m, "L2H0"), "Unknown head L2H0.*L0H0 to L1H7"),
        (lambda m: tlc.ablate(m, ["L0H0", (1, -1)]), "Unknown head L1H-1"),
        (lambda m: tlc.ablate(m, 3), "does not name a head"),
        (lambda m: tlc.qk_circuit(m, "head five"), "does not name a head"),
        (lambda m: tlc.ov_circuit(m, "L0H0", via="L1H0"), "L1H0 cannot feed L0H0"),
        (lambda m: tlc.ablate_edge(m, "L1H0", "L1H1", "K"), "cannot feed"),
        (lambda m: tlc.qk_eigenvalues(m, key_via="L1H0"), "last layer"),
        (lambda m: tlc.qk_circuit(m, "L0H0", offset=1), "rotary"),
        (lambda m: tlc.bigrams(m, " returnn"), r"splits into 2 tokens, \[' return', 'n'\]. Near tokens: ' return'"),
        (lambda m: tlc.bigrams(m, ""), "not a single token"),
        (lambda m: tlc.skip_trigrams(m, sources=[4096]), "4096 is out of range.*0 to 4095"),
        (lambda m: tlc.skip_trigrams(m, k=0), "k must be"),
        (lambda m: tlc.expand_logits(m, torch.tensor([1, -2])), "-2 is out of range"),
        (lambda m: tlc.expand_logits(m, torch.ones(3)), "tensor of ids"),
        (lambda m: tlc.expand_logits(m, torch.tensor([1])), "too short"),
        (lambda m: tlc.attention(m, ""), "empty"),
        (lambda m: tlc.attention(m, []), "empty"),
        (lambda m: tlc.term_importance(m, "word " * 200), "too long.*128"),
        (lambda m: tlc.repeated_tokens(m, length=64), "at most 63"),
        (lambda m: tlc.head_scores(m, "induction", "no repeats"), "No token repeats"),
        (lambda m: tlc.head_scores(m, "inductive"), "kind must be one of"),
        (lambda m: tlc.composition(m, "O"), "kind must be one of"),
        (lambda m: tlc.ov_eigenvalues(m, embedding="mlp0"), "needs a model with MLPs"),
        (lambda m: tlc.ablate(m, "L0H0", mode="resample"), "needs reference"),
        (lambda m: tlc.ablation_sweep(m, metric=lambda logits, tokens: logits), "one number for each"),
        (lambda m: tlc.composition(tlc.attn_only(1, **SHAPE), "K"), "at least 2 attention layers.*has 1"),
        (lambda m: tlc.skip_trigrams(tlc.attn_only(0, **SHAPE)), "at least 1 attention layer"),
        (lambda m: tlc.attention(tlc.attn_only(1, **SHAPE), "text"), "no tokenizer"),
        (lambda m: tlc.expand_attention(m, torch.ones(200_000, 128, dtype=torch.int8), "L1H0"), "GB free"),
        (lambda m: tlc.skip_trigrams(m, k=4000, n_sources=4000), "GB free"),
    ],
)
def test_errors_name_the_cause(mini_2l, call, message):
    with pytest.raises(tlc.CircuitsError, match=message):
        call(mini_2l)
