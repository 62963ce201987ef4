"""The report and the command line."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from models import SHAPE, random_model

import tl_circuits as tlc
from tl_circuits import cli

MARKUP = "<b></script>&amp;<img src=x><!--\n ’"


def run_cli(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["tl-circuits", *map(str, arguments)])
    monkeypatch.setattr("warnings.formatwarning", sys.modules["warnings"].formatwarning)
    with pytest.raises(SystemExit) as exit:
        cli.main()
    return exit.value.code, *capsys.readouterr()


def test_the_report_of_a_users_text(tmp_path, monkeypatch, capsys, mini_2l, circuit):
    (tmp_path / "notes.txt").write_text("The quick brown fox jumps over the lazy dog. " * 20, encoding="utf-16")
    monkeypatch.chdir(tmp_path)
    code, out, _ = run_cli(
        monkeypatch, capsys, "report", "--text", "notes.txt", "--json", "numbers.json", "--device", "cpu"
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
    assert scores == pytest.approx(tlc.ov_eigenvalues(mini_2l).positivity.tensor.flatten().tolist(), abs=1e-5)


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
    assert reason in report.html() and "bigrams" in json.loads(report.json())["results"]
    assert "no tokenizer" in tlc.report(model()).html()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report mini-9l", "no model or folder"),
        ("report --device gpu", "Device 'gpu'"),
        ("report --text absent.txt", "No file or folder"),
        ("report --text tiny.txt -o tiny.txt", "different files"),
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


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


def opened(browser, path, width=1280):
    """The page, with the network blocked, and a list of everything that went wrong in it."""
    page, faults = browser.new_context(offline=True, viewport={"width": width, "height": 800}).new_page(), []
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.goto(path.as_uri())
    page.wait_for_function(
        "() => [...document.querySelectorAll('.attention')].every((view) => view.querySelector('canvas'))"
    )
    return page, faults


@pytest.mark.slow
def test_the_default_report_works_in_a_browser(browser, tmp_path):
    subprocess.run([sys.executable, "-m", "tl_circuits", "report"], cwd=tmp_path, check=True)
    assert (tmp_path / "circuits.html").stat().st_size < 12e6
    for width in (1280, 390):
        page, faults = opened(browser, tmp_path / "circuits.html", width)
        drawn = page.locator(".plot").evaluate_all(
            "plots => plots.map(p => !!p.querySelector('.point, .hm image, .js-line'))"
        )
        assert len(drawn) >= 15 and all(drawn) and page.locator(".attention").count() == 2
        assert page.locator(".refusal").count() == 0 and faults == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    rows = page.locator("#skip-trigrams tbody tr:visible")
    page.select_option("#head", "L1H3")
    assert set(rows.locator("td:first-child").all_inner_texts()) == {"L1H3"}
    page.select_option("#head", "")
    everything = rows.count()
    page.fill("#search", "self")
    assert 0 < rows.count() < everything and all("self" in text.lower() for text in rows.all_inner_texts())


@pytest.mark.slow
def test_markup_in_tokens_is_shown_and_not_obeyed(browser, marked_up_model, tmp_path):
    views = [tlc.attention(marked_up_model, MARKUP)._repr_html_() for _ in range(2)]
    (tmp_path / "views.html").write_text(
        f"<meta charset='utf-8'>{''.join(views)}<p id='after'>end</p>", encoding="utf-8"
    )
    for path in (tlc.report(marked_up_model, MARKUP).save(tmp_path / "report.html"), tmp_path / "views.html"):
        page, faults = opened(browser, path)
        assert "<b></script>&amp;<img␣src=x><!--↵␣\\xe2\\x80\\x99" in page.locator(".attention").first.text_content()
        assert (
            page.locator(".attention").count() == 2 and page.locator("img, .attention b").count() == 0 and faults == []
        )
    assert page.locator("#after").inner_text() == "end"
