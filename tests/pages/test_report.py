"""The report and the command line."""

import io
import json
import re
import sys
from functools import partial

import pytest
import torch
from commands import run_cli
from models import SHAPE, random_model
from tqdm import tqdm

import tl_circuits as tlc
from tl_circuits.core.progress import progress
from tl_circuits.pages.frame import render
from tl_circuits.pages.wording import for_reader


def test_a_command_tells_once_what_it_guessed_of_a_corpus(tmp_path, monkeypatch, capsys, recwarn):
    (tmp_path / "rows.txt").write_text('{"text": "Un café, une crêpe."}\n' * 20, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    code, _, err = run_cli(monkeypatch, capsys, "report", "mini-0l", "--text", "rows.txt")
    assert code == 0 and err.count("read as JSON Lines") == 1
    assert not any("JSON Lines" in str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match="read as JSON Lines"):
        tlc.read_corpus("rows.txt", tokenizer="mini-0l")


def test_the_report_of_a_users_text(tmp_path, monkeypatch, capsys):
    model = tlc.load("code-2l", device="cpu")  # The default.
    circuit = tlc.induction_circuit(model)
    (tmp_path / "notes.txt").write_text("The quick brown fox jumps over the lazy dog. " * 20, encoding="utf-16")
    monkeypatch.chdir(tmp_path)
    code, out, _ = run_cli(
        monkeypatch,
        capsys,
        "report",
        *["--text", "notes.txt", "--encoding", "utf-16", "--json", "numbers.json", "--device", "cpu"],
    )
    assert code == 0 and f"fed by {circuit.previous_token_heads[0]}" in out
    page, numbers = (
        (tmp_path / "circuits.html").read_text(encoding="utf-8"),
        json.loads((tmp_path / "numbers.json").read_text()),
    )
    assert len(page.encode()) < 12e6 and "\\u2423l" in page and numbers["findings"][0] in page
    assert list(numbers["not_applicable"]) == ["skip_trigram_bugs"]
    assert numbers["results"]["induction_circuit"]["heads"] == list(map(str, circuit.heads))
    scores = [row["positivity"] for row in numbers["results"]["ov_eigenvalues"]["positivity"]]
    assert scores == pytest.approx(tlc.ov_eigenvalues(model).positivity.tensor.flatten().tolist(), abs=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: tlc.attn_only(0, **SHAPE), "at least 1 attention layer"),
        (lambda: tlc.attn_only(1, **SHAPE), "at least 2 attention layers"),
        (lambda: random_model(3, attn_only=False, d_mlp=9), "MLPs are not linear"),
    ],
)
def test_parts_that_do_not_apply_say_why(model, reason):
    report = tlc.report(model(), torch.arange(1, 17))
    page = report.html()
    assert reason in page and "bigrams" in json.loads(report.json())["results"]
    said = " ".join(re.findall(r'<p class="(?:refusal|remark)">(.*?)</p>', page))
    assert "Not shown" in said and not re.findall(r"[a-z]_[a-z]|\w=", said)
    assert all(f'id="{anchor}"' in page for anchor in re.findall(r'<a href="#([\w-]+)"', page))
    assert "no tokenizer" in tlc.report(model()).html()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report mini-9l", "no model or folder"),
        ("report --device gpu", "Device 'gpu'"),
        ("report --text absent.txt", "No file or folder"),
        ("report --text tiny.txt -o tiny.txt", "read as an input"),
        ("report -o a.html --json a.html", "different files"),
        ("report -o a.json", "pass --json"),
        ("report -o .", "is a folder"),
        ("train tiny.txt", "too small"),
        ("train tiny.txt --steps 0", "steps must be"),
        ("train --preset huge", "preset must be"),
        ("train tiny.txt -o .", "not empty"),
        ("train --resume", "no run to resume"),
        ("reproduce mini-0l --text tiny.txt", "three models"),
    ],
)
def test_mistakes_get_a_message_and_leave_nothing_behind(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny.txt").write_text("only five words are here")
    code, _, err = run_cli(monkeypatch, capsys, *arguments.split())
    assert code == 2 and message in err and "Traceback" not in err
    assert [path.name for path in tmp_path.iterdir()] == ["tiny.txt"]


@pytest.mark.parametrize(
    ("message", "plain"),
    [
        ("term_importance needs two layers. Try 'mini-2l'.", "This part needs two layers."),
        ("Id 0 starts. If not, say so with start_token=. Rows differ.", "Id 0 starts. Rows differ."),
        ("Look at L0H1. It goes by position: see stream='real'.", "Look at L0H1. It goes by position."),
        ("The loss is 3.458. Nothing was removed.", "The loss is 3.458. Nothing was removed."),
    ],
)
def test_a_reader_gets_the_fact_without_the_advice_on_what_to_call(message, plain):
    assert for_reader(message) == plain


def test_a_page_carries_only_the_libraries_that_it_uses():
    assert len(render("frame.html")) < 50_000


@pytest.fixture(scope="module")
def large_report():
    model = random_model(3, attn_only=False, d_mlp=9, n_heads=11, dtype=torch.float32)
    return model, tlc.report(model, torch.tensor([0, 5, 6, 7, 5, 6, 9]))


def test_a_large_model_has_only_its_leading_heads_ablated_and_says_so(large_report):
    model, report = large_report
    screened, whole = report.results["ablation_sweep"], tlc.ablation_sweep(model)
    ablated = screened.tensor.isfinite()
    assert ablated.sum() == 8 and "Only 8 of the 33 heads were ablated" in screened.notes[-1]
    torch.testing.assert_close(screened.tensor[ablated], whole.tensor[ablated])


@pytest.mark.exhaustive
def test_the_one_prediction_is_explained_and_says_when_the_model_is_wrong(large_report):
    model, report = large_report
    prompt = torch.tensor([[0, 5, 6, 7, 5]])  # The pair (5, 6) has been seen before.
    clean, scrambled = (model(rows)[:, -1].detach().log_softmax(-1) for rows in (prompt, tlc.scrambled(model, prompt)))
    shares = report.results["prediction_tokens"].tensor
    assert shares.sum().item() == pytest.approx((clean[:, 6] - scrambled[:, 6]).mean().item(), abs=1e-3)
    rank = 1 + int((clean > clean[:, 6]).sum())
    assert rank > 1 and f"the model is wrong: &#39;6&#39; ranks {rank}," in report.html()


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream", "disable", "is_shown"),
    [(Terminal, False, True), (Notebook, False, True), (io.StringIO, False, False), (Terminal, True, False)],
)
def test_progress_shows_only_in_a_terminal_or_a_notebook(monkeypatch, stream, disable, is_shown):
    # tqdm reads TQDM_DISABLE, which these tests set, when it is imported.
    monkeypatch.setattr("tl_circuits.core.progress.tqdm", partial(tqdm, disable=False))
    monkeypatch.setattr(sys, "stderr", written := stream())
    assert list(progress(range(3), "Working", delay=0, disable=disable)) == [0, 1, 2]
    assert ("Working" in written.getvalue()) == is_shown
