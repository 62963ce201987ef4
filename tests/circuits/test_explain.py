"""The page of one prediction: its numbers against the model and the slower analyses, its sentences, and a browser."""

import csv
import html
import json
import re
from itertools import combinations
from xml.etree import ElementTree

import families
import pytest
import torch
from commands import run_cli
from models import (
    MAJOR,
    Dense,
    NoStrayTensors,
    close,
    differ,
    random_model,
    random_tokens,
    skip_if_offline,
    wired_induction,
)
from test_report_in_browser import MARKUP, browser  # noqa: F401
from toys import sorter

import tl_circuits as tlc

PROMPT, CORRUPT = "import zipfile, shutil\nimport zipfile, sh", "import zipfile, osutil\nimport zipfile, sh"
ANSWER = {"target": 3, "versus": 8}


def frames(report):
    return {name: result.df for name, result in report.results.items()}


def column(frame, key, value):
    return frame.set_index(key)[value]


def numbers_of(series):
    return torch.tensor(series.tolist(), dtype=torch.float64)


def edges_into(frame, target, kind):
    return column(frame[(frame["target"] == target) & (frame["kind"] == kind)], "source", "effect")


def drawn_heads(report):
    return {name for name in report.results["diagram"].df["source"] if re.fullmatch(r"L\d+H\d+", name)}


def prose(report):
    return html.unescape(re.sub(r"<(script|style).*?</\1>|<[^>]*>", " ", report.html(), flags=re.DOTALL))


def by_side(model, tokens, head, side):
    """[destination, source] scores for each writer of the query or the key, from the expansion of one head."""
    grouped = tlc.expand_attention(model, tokens, head).by(side)
    return dict(zip(grouped.labels, grouped.tensor[:, 0], strict=True))


def check_against_the_expansions(model, tokens, tolerance):
    """The direct effects, and the last drawn head's tokens and writers."""
    found = frames(tlc.explain(model, tokens, **ANSWER))
    direct = tlc.expand_logits(model, tokens, position=-1, **ANSWER).by("head")
    ours = column(found["nodes"], "node", "direct").rename({"embed": "direct"})
    close(numbers_of(ours[direct.labels[:-1]]), direct.tensor[:-1].flatten(), tolerance)

    row = found["heads"].iloc[-1]
    sources, writers = (found[name][found[name]["head"] == row["head"]] for name in ("sources", "writers"))
    seen = slice(row["destination"] + 1)
    weighted = tlc.attention(model, tokens, heads=row["head"]).tensor[0, 0, row["destination"], seen]
    close(numbers_of(sources["moved"]), weighted / weighted.sum(), tolerance)
    for side in ("query", "key"):
        rows = {name: scores[row["destination"]] for name, scores in by_side(model, tokens, row["head"], side).items()}
        leads = torch.stack([rows[name][row["source"]] - rows[name].nanmean() for name in writers["writer"]])
        close(numbers_of(writers[side]), leads, tolerance)
    differ(writers["query"].tolist(), writers["key"].tolist())

    last_head = found["heads"][found["heads"]["destination"] == tokens.shape[1] - 1]["head"].iloc[-1]
    theirs = tlc.term_sources(model, tokens, f"* -> {last_head}", position=-1, **ANSWER).tensor.flatten()
    close(numbers_of(found["sources"].query(f"head == '{last_head}'")["direct"]), theirs, tolerance)


@pytest.fixture(scope="module")
def induction(mini_2l):
    return tlc.explain(mini_2l, PROMPT, corrupt=CORRUPT)


@pytest.mark.parametrize("options", [{"attn_only": False, "d_mlp": 9}, {"positions": "rotary"}])
def test_one_run_is_divided_as_the_expansions_divide_it(options):
    model = random_model(2, **options)
    check_against_the_expansions(model, random_tokens(model, 1, 7), 1e-8)


def test_positions_that_never_enter_the_stream_still_steer(mini_2l):
    check_against_the_expansions(mini_2l, mini_2l.to_tokens(PROMPT), 2e-3)


@pytest.mark.skipif(MAJOR < 4, reason="the tiny families are bridges")
@pytest.mark.parametrize("family", ["Pythia", "Llama 3.1", "Qwen3", "Gemma 2"])
def test_other_families(family):
    model = families.bridge(family)
    tokens, corrupt = 1 + random_tokens(model, 2, 8)[:, None] % 200
    check_against_the_expansions(model, tokens, 2e-3)
    report = tlc.explain(model, tokens, corrupt=corrupt, target=3)
    logits = families.plain(family)(torch.cat([tokens, corrupt])).logits[:, -1]
    clean_value, corrupt_value = logits[:, 3] - logits.mean(-1)
    close(report.results["nodes"].df["direct"].sum(), clean_value - corrupt_value, 2e-3)
    assert ("caps its logits" in json.dumps(json.loads(report.json())["notes"])) == (family == "Gemma 2")


def test_a_value_edge_is_the_sum_of_the_paths_through_it():
    model = random_model(3, n_heads=2)
    tokens = random_tokens(model, 1, 7)
    edges = tlc.explain(model, tokens, **ANSWER).results["edges"].df
    paths = tlc.expand_logits(model, tokens, position=-1, **ANSWER)
    from_embedding = [label for label in paths.labels if label.startswith("L1H0")]
    close(edges_into(edges, "L1H0", "V")["embed"], sum(paths[label].sum() for label in from_embedding))
    through = [label for label in paths.labels if label.startswith("L0H1 -> L1H0")]
    close(edges_into(edges, "L1H0", "V")["L0H1"], sum(paths[label].sum() for label in through))
    differ(edges_into(edges, "L1H0", "V")["L0H1"], paths["L0H1 -> L1H0"].sum())


def test_query_and_key_edges_each_divide_what_a_head_gains_over_even_attention():
    model = random_model(2, norm=None, positions="rotary")
    tokens = random_tokens(model, 1, 7)
    with torch.no_grad():
        for name in ("b_Q", "b_K", "b_V", "b_O"):  # No edge carries these.
            for block in model.blocks:
                getattr(block.attn, name).zero_()
    edges = tlc.explain(model, tokens, **ANSWER).results["edges"].df
    with torch.no_grad():
        sharp = model(tokens)[0, -1]
        model.blocks[1].attn.W_Q[2] = 0
        gain = sharp - model(tokens)[0, -1]
    for kind in "QK":
        close(edges_into(edges, "L1H2", kind).sum(), gain[3] - gain[8])
        differ(edges_into(edges, "L1H1", kind).sum(), gain[3] - gain[8])


def test_with_a_corrupt_prompt_the_edges_are_traced_and_the_largest_nodes_patched():
    model = random_model(2, attn_only=False, d_mlp=9)
    tokens, corrupt = random_tokens(model, 2, 7)[:, None]
    found = frames(tlc.explain(model, tokens, corrupt=corrupt, **ANSWER))
    graph = tlc.trace(model, tokens, corrupt, n_paths=0, **ANSWER)
    both = found["edges"].merge(graph.df, on=["source", "target", "kind"])
    assert len(both) == len(graph.df)
    close(numbers_of(both["effect_x"]), numbers_of(both["effect_y"]))

    nodes = found["nodes"].dropna(subset="patched")
    assert len(nodes) == 10 and nodes["effect"].abs().is_monotonic_decreasing
    with torch.no_grad():
        clean = model(tokens)[0, -1]
        for row in nodes.itertuples():
            with tlc.ablate(model, row.node, mode="resample", reference=corrupt):
                lost = clean - model(tokens)[0, -1]
            assert row.patched == pytest.approx(float(lost[3] - lost[8]), abs=1e-9)
            assert row.confirmed == ((lost[3] - lost[8]) / row.effect >= 0.5)
            with tlc.ablate_edge(model, row.node, "logits", mode="resample", reference=corrupt, freeze_scale=False):
                lost = clean - model(tokens)[0, -1]
            assert row.patched_direct == pytest.approx(float(lost[3] - lost[8]), abs=1e-9)


def test_what_the_weights_say_is_what_the_dense_matrices_say():
    model = random_model(2)
    report, dense = tlc.explain(model, random_tokens(model, 1, 7), **ANSWER), Dense(model)
    found = frames(report)
    for (name, token), rows in found["token_effects"].groupby(["head", "token_id"]):
        row = dense.X[token] @ dense.OV((int(name[1]), int(name[3]))) @ dense.U
        outs = rows["out_id"].tolist()
        close(numbers_of(rows["ov"]), row[outs])
        assert (outs[0], outs[-1]) == (row.argmax(), row.argmin()) and token in outs
        assert rows["rank"].tolist() == [(row >= row[out]).sum() for out in outs]
    assert set(found["feeders"]["head"]) == {head for head in drawn_heads(report) if head.startswith("L1")}
    for row in found["feeders"].itertuples():
        head = (1, int(row.head[3]))
        reader = {"Q": dense.QK(head), "K": dense.QK(head).T, "V": dense.OV(head)}[row.kind]
        writers = [dense.OV((0, index)) for index in range(4)]
        scores = torch.stack([(writer @ reader).norm() / writer.norm() / reader.norm() for writer in writers])
        own = scores[int(row.feeder[3])]
        close(row.composition + report.results["k_composition"].baseline, own, 1e-6)
        assert row.rank == (scores >= own).sum()


@pytest.mark.parametrize("corrupt", [None, [0, 5, 9, 14, 2, 7, 9]])
def test_the_sentences_tell_a_hand_wired_circuit(corrupt):
    prompt = [0, 5, 9, 13, 2, 7, 9]
    report = tlc.explain(wired_induction(), prompt, corrupt=corrupt)
    text = " ".join(report.findings)
    assert "top prediction of this model is '13'" in text and "L1H2's OV circuit are mostly positive" in text
    assert re.search(r"L1H2 \(layer 1, attention head 2\) writes most .* from '13' at position 3\.", text)
    assert "Attending to '13' raises that token more than any other" in text
    if corrupt is None:
        assert "L0H1 its keys" in text and drawn_heads(report) == {"L0H1", "L1H2"}
        assert report.results["heads"].df.query("head == 'L0H1'")[["destination", "source"]].values.tolist() == [[3, 2]]
    else:  # The corrupt prompt changes only what is copied.
        assert "keys" not in text and "confirms 1 of" in text

    opposite = tlc.explain(wired_induction(copying=-1.0), prompt, corrupt=corrupt, target=13)
    text = " ".join(opposite.findings)
    assert "'13' ranks 24" in text and "below the average token's" in text and "copies" not in text
    assert "mostly negative" in text and "lowers that token more than any other" in text


def test_a_number_added_to_every_logit_changes_nothing():
    model = random_model(1)
    tokens = random_tokens(model, 1, 7)
    before, logits = tlc.explain(model, tokens), model(tokens)[0, -1].detach()
    about = json.loads(before.json())
    assert about["target"] == str(int(logits.argmax()))
    close(before.results["nodes"].df["direct"].sum() + about["of_biases"], logits.max() - logits.mean())
    with torch.no_grad():
        model.W_U.add_(torch.linspace(-3, 3, 20)[:, None])
    differ(model(tokens)[0, -1], logits)
    assert tlc.explain(model, tokens).findings == before.findings


def test_the_page_has_a_panel_for_every_head_and_no_names_from_the_code(induction):
    page, edges = induction.html(), induction.results["diagram"].df
    assert set(re.findall(r'id="panel-(\w+)"', page)) == drawn_heads(induction) and len(page.encode()) < 12e6
    assert all(row.target in {"logits", *edges["source"][: row.Index]} for row in edges.itertuples())
    text = prose(induction)
    assert all(finding in text for finding in induction.findings) and "L0H1" in induction.findings[2]
    assert re.findall(r"\w+_\w+|\w+=|\bnan\b|\bNone\b", text) == ["tl_circuits"]
    assert "<iframe" in induction._repr_html_() and isinstance(induction, tlc.Report)


@pytest.mark.parametrize("corrupt", [None, "import re"])
def test_models_with_fewer_layers(mini_0l, mini_1l, corrupt):
    empty = tlc.explain(mini_0l, "import os", corrupt=corrupt)
    about = json.loads(empty.json())
    rest = about["of_biases"] if corrupt is None else about["corrupt_value"]
    close(empty.results["edges"].df["effect"].item() + rest, torch.tensor(about["value"]), 1e-4)
    assert "none to choose" in empty.html()
    assert "composes with none" in tlc.explain(mini_1l, "import os", corrupt=corrupt).html()


def test_a_toy_model_says_what_it_cannot_read():
    report = tlc.explain(sorter(2, d_vocab_out=10), [10, 3, 11])
    assert "12 input tokens and 10 output tokens" in prose(report) and "ov_eigenvalues" not in report.results
    assert "'10'" in tlc.explain(sorter(), [10]).html().replace("&#39;", "'")


@pytest.mark.parametrize("corrupt", [None, [1, 9, 5, 2]])
def test_each_device_gives_the_cpus_answer_and_nothing_is_made_on_the_default_one(device, corrupt):
    on_cpu, model = (random_model(2, dtype=torch.float32, device=place) for place in ("cpu", device))
    with torch.device("meta"), NoStrayTensors():
        expected = tlc.explain(on_cpu, [1, 7, 5, 2], corrupt=corrupt, **ANSWER).results["nodes"].tensor
    effects = tlc.explain(model, [1, 7, 5, 2], corrupt=corrupt, **ANSWER).results["nodes"].tensor
    assert effects.device.type == device
    close(effects, expected, 1e-3)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "is empty"),
        (["import os", "import re"], {}, "holds 2 prompts"),
        ("import os", {"corrupt": ["import re", "import re"]}, "corrupt prompt holds 2"),
        ("import os", {"corrupt": "import os, re"}, "has 3 tokens and the corrupt prompt has 5"),
        ("import os", {"corrupt": "import os"}, "the same as the prompt"),
        ("import os", {"target": " zebra crossing"}, "target must be one token"),
        ("import os", {"target": [3, 4]}, "target must be one token"),
        ("import os", {"versus": 5000}, "out of range"),
        ("import os", {"target": 5, "versus": 5}, "is also the target"),
    ],
)
def test_bad_questions_are_refused(mini_2l, prompt, options, message):
    with pytest.raises(tlc.CircuitsError, match=message):
        tlc.explain(mini_2l, prompt, **options)


@pytest.mark.slow
def test_the_longest_prompt_fits_on_a_page():
    model = sorter(1, n_ctx=1024, n_heads=16, d_head=2)
    report = tlc.explain(model, random_tokens(model, 1, 1024))
    assert len(report.html().encode()) / len(drawn_heads(report)) < 12e6 / 48  # A page has at most 48 heads.


def test_a_prompt_too_long_for_a_page_is_refused():
    with pytest.raises(tlc.CircuitsError, match="room for 1,024"):
        tlc.explain(sorter(n_ctx=1100), [1] * 1025)


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = "--corrupt", "import re", "--target", ".", "--versus", ",", "--json", "numbers.json", "--device", "cpu"
    code, out, _ = run_cli(monkeypatch, capsys, "explain", "mini-1l", "import os", *options)
    numbers = json.loads((tmp_path / "numbers.json").read_text())
    assert code == 0 and numbers["findings"][0] in out and (tmp_path / "explanation.html").exists()
    assert (numbers["corrupt"][-1], numbers["target"], numbers["versus"]) == (" re", ".", ",")

    tlc.save(sorter(), tmp_path / "toy")
    code, out, _ = run_cli(monkeypatch, capsys, "explain", "toy", "10, 3 7", "--target", "7", "-o", "toy.html")
    assert code == 0 and "logit of '7'" in out and (tmp_path / "toy.html").exists()
    for arguments, message in ((["three"], "Give token ids"), (["10 3", "--target", "1 2"], "one token")):
        code, _, err = run_cli(monkeypatch, capsys, "explain", "toy", *arguments, "-o", "not.html")
        assert code == 2 and message in err and not (tmp_path / "not.html").exists()


@pytest.mark.download
def test_gpt2_names_the_indirect_object():
    skip_if_offline("gpt2")
    report = tlc.explain(
        tlc.load("gpt2", device="cpu"),
        "When Mary and John went to the store, John gave a drink to",
        corrupt="When Anna and Paul went to the store, Tom gave a drink to",
        target=" Mary",
        versus=" John",
    )
    assert re.match(r"L9H9 .* from ' Mary' at position 2\. .* L10H7 pulls", report.findings[1])
    assert re.search(r"L8H(6|10) does most to change L9H9's query", report.findings[2])
    assert "L9H9's OV circuit are mostly positive" in report.findings[3] and len(report.html().encode()) < 12e6
    assert "For L9H9 and L9H6 the direct effect holds" in report.findings[4]  # The backup name movers step in.
    looks = report.results["heads"].df.set_index("head")[["destination", "source"]]
    assert looks.loc[["L3H0", "L5H5", "L8H6"]].values.tolist() == [[10, 4], [10, 5], [14, 10]]


@pytest.fixture(scope="module")
def visit(browser, tmp_path_factory):  # noqa: F811
    """Opens a page with the network blocked, and lists everything that goes wrong in it."""

    def opened(markup, width=1280, **options):
        path = tmp_path_factory.mktemp("page") / "page.html"
        path.write_text(markup, encoding="utf-8")
        page = browser.new_context(offline=True, viewport={"width": width, "height": 800}, **options).new_page()
        page.set_default_timeout(120_000)
        faults, local = [], ("file:", "data:", "blob:")
        page.on("request", lambda request: request.url.startswith(local) or faults.append(request.url))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.goto(path.as_uri())
        return page, faults

    return opened


def chosen(page):
    """The head whose panel shows, which must be the one marked in the diagram and in the menu."""
    name = page.locator(".panel:visible").get_attribute("aria-label")
    assert page.locator('[aria-pressed="true"]').get_attribute("data-head") == name
    assert page.locator("#head").input_value() == name
    return name


def downloaded(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value.path()


@pytest.mark.slow
def test_a_head_is_chosen_by_mouse_or_keyboard_and_the_slider_draws_edges(visit, induction, mini_2l):
    page, faults = visit(induction.html())
    edges = induction.results["diagram"].df
    assert chosen(page) == edges["source"][0] != "L0H1"
    page.click('[data-head="L0H1"]')
    assert chosen(page) == "L0H1"
    destination = column(induction.results["heads"].df, "head", "destination")["L0H1"]
    pattern = tlc.attention(mini_2l, PROMPT, heads="L0H1", weighted=False).tensor[0, 0, destination]
    titles = page.locator(".panel:visible .token title").all_text_contents()
    assert float(re.search(r"(\d+)%", titles[destination - 1])[1]) == pytest.approx(
        100 * pattern[destination - 1], abs=1
    )

    page.focus("#head")
    for key in ("Enter", "Space"):
        page.keyboard.press("Tab")
        page.keyboard.press(key)
        assert chosen(page) == page.evaluate("document.activeElement.dataset.head") != "L0H1"

    page.focus("#edge-count")
    for key, count in (("End", len(edges)), ("Home", 1), ("ArrowRight", 2)):
        page.keyboard.press(key)
        lines = page.locator(".edge .line").evaluate_all(
            "all => all.map(line => [line.parentNode.dataset.source, line.parentNode.classList[1],"
            " line.getAttribute('stroke-dasharray') !== 'none', Number(line.getAttribute('stroke-width'))])"
        )
        rows = edges.head(count)
        assert [line[:3] for line in lines] == [[r.source, r.kind or "other", r.effect < 0] for r in rows.itertuples()]
        widths = rows.assign(width=[line[3] for line in lines]).sort_values("effect", key=abs)["width"]
        assert widths.is_monotonic_increasing and widths.nunique() > count // 2
    for head in sorted(drawn_heads(induction))[::4]:  # The menu brings in heads that are not drawn yet.
        page.select_option("#head", head)
        assert chosen(page) == head
    assert faults == []


@pytest.mark.slow
def test_on_a_phone_a_tap_chooses_and_nothing_overflows_or_overlaps(visit, induction):
    page, faults = visit(induction.html(), 360, has_touch=True, is_mobile=True)
    page.tap('[data-head="L0H1"]')
    assert chosen(page) == "L0H1"
    page.wait_for_function("() => document.getElementById('panel-L0H1').getBoundingClientRect().top < 700")
    page.locator("#edge-count").press("End")
    boxes = page.locator(".node .box").evaluate_all("all => all.map(box => box.getBoundingClientRect().toJSON())")
    assert len(boxes) == len(drawn_heads(induction)) and all(0 <= b["left"] < b["right"] <= 360 for b in boxes)
    assert all(abs(a["x"] - b["x"]) >= a["width"] or a["y"] != b["y"] for a, b in combinations(boxes, 2))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360 and faults == []


@pytest.mark.slow
def test_markup_stays_text_in_a_notebook_and_in_what_is_taken_away(visit, marked_up_model):
    prompt = f"={MARKUP}"
    report = tlc.explain(marked_up_model, prompt, target="</script>", versus="<img src=x>")
    page, faults = visit(f"<meta charset='utf-8'>{report._repr_html_()}")
    frame = page.frame_locator("iframe")
    assert "</script>" in frame.locator("h1").inner_text() and frame.locator("img, b").count() == 0
    assert "<img␣src=x>" in frame.locator(".panel:visible .strip").text_content()

    for figure in (frame.locator("#map figure"), frame.locator(".panel:visible figure").first):
        drawing = ElementTree.parse(downloaded(page, figure.locator('[data-image="svg"]'))).getroot()
        words = " ".join(" ".join(drawing.itertext()).split())
        assert " ".join(figure.locator(".title").inner_text().split()) in words and "</script>" in words
        assert downloaded(page, figure.locator('[data-image="png"]')).read_bytes().startswith(b"\x89PNG")

    assert frame.locator("table").count() == frame.locator("figure:has(table) [data-csv]").count()
    path = downloaded(page, frame.locator(".panel:visible figure:has(.moved) [data-csv]"))
    with path.open(encoding="utf-8-sig", newline="") as file:
        tokens = [row["token"] for row in csv.DictReader(file)]
    assert len(tokens) > frame.locator(".panel:visible .moved tbody tr").count()
    assert tokens[1:4] == ["'=", "<b>", "</script>"] and faults == []
