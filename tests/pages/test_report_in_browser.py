"""The report as a reader meets it, in Chromium. The tests share one page, since making and opening it is slow."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest
from browsing import MARKUP, glide_to

import tl_circuits as tlc
from tl_circuits.pages.contents import SECTIONS
from tl_circuits.pages.page import _SurveyPage
from tl_circuits.paper import survey

pytestmark = pytest.mark.slow

LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}


def opened(browser, path):
    """The page, with the network blocked, and a list of everything that went wrong in it."""
    page, faults = browser.new_context(offline=True, viewport=LAPTOP).new_page(), []
    page.set_default_timeout(120_000)
    own = ("file:", "data:", "blob:")
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.goto(path.as_uri())
    page.wait_for_function(
        "() => [...document.querySelectorAll('.attention')].every((view) => view.querySelector('[data-head]'))"
    )
    return page, faults


@pytest.fixture(scope="module")
def surveyed(mini_2l, library_text):
    with pytest.MonkeyPatch.context() as patch:  # Less text makes the same page.
        patch.setattr(survey, "_FOR_SMALL", replace(survey._FOR_SMALL, text_tokens=2000, costed_tokens=2000))
        return survey.survey(mini_2l, library_text, "Python's standard library")


@pytest.fixture(scope="module")
def shared_page(browser, surveyed, tmp_path_factory):
    path = tlc.Report(_SurveyPage(surveyed)).save(tmp_path_factory.mktemp("report") / "circuits.html")
    assert path.stat().st_size < 12e6
    return opened(browser, path)


@pytest.fixture
def page(shared_page):
    page, faults = shared_page
    yield page
    assert faults == []


def part_of_a_report(surveyed, path, **results):
    """A page of only these results, which opens quickly."""
    refusals = {part.result: "Left out." for parts in SECTIONS.values() for part in parts if part.result not in results}
    return tlc.Report(_SurveyPage(replace(surveyed, results=results, refusals=refusals))).save(path)


def hover_text(page, plot, x, y):
    """What shows when the pointer is at these values of a plot's axes."""
    plot.scroll_into_view_if_needed()
    place = """(plot, [x, y]) => {
        const box = plot.getBoundingClientRect(), { xaxis, yaxis } = plot._fullLayout;
        return [box.x + xaxis._offset + xaxis.l2p(x), box.y + yaxis._offset + yaxis.l2p(y)];
    }"""
    page.mouse.move(0, 0)
    plot.locator(".hovertext").first.wait_for(state="detached")
    page.mouse.move(*plot.evaluate(place, [x, y]))
    return plot.locator(".hovertext").first.text_content()


def downloaded(page, action):
    with page.expect_download() as download:
        action()
    return download.value.path()


def test_everything_is_drawn(page):
    drawn = page.locator(".plot").evaluate_all(
        "plots => plots.map(p => !!p.querySelector('.point, .hm image, .js-line'))"
    )
    assert len(drawn) >= 16 and all(drawn)
    assert page.locator(".attention").count() == 2 and page.locator("p.refusal").count() == 0


def test_a_bar_gives_its_error_anywhere_along_its_row(page, surveyed):
    rows, plot = surveyed.results["ablation_sweep"].top(16, by="size"), page.locator("#ablation-sweep-part .plot")
    for place in (0, 8):
        row = rows.iloc[place]
        text = hover_text(page, plot, float(rows["change"].max() / 2), place)
        assert row["head"] in text and f"{row['change']:.3f} ± {row['standard_error']:.3f}" in text


def test_a_composition_line_answers_all_along(page, circuit):
    source, target = circuit.previous_token_heads[0], max(circuit.heads)
    plot, name = page.locator("#k-composition-diagram .plot"), f"{source} → {target}.K"
    x, y = plot.evaluate(
        """(plot, name) => {
            const { x, y } = plot._fullData.find((trace) => trace.hovertemplate?.startsWith(name));
            return [[...x], [...y]];
        }""",
        name,
    )
    for share in (0.37, 0.5, 0.63):
        assert name in hover_text(page, plot, x[int(share * len(x))], y[int(share * len(y))])


def test_the_three_kinds_of_composition_share_a_scale(page, surveyed):
    limits = "plot => [plot._fullData[0].zmin, plot._fullData[0].zmax]"
    largest = {kind: surveyed.results[f"{kind}_composition"].df["score"].abs().max() for kind in "qkv"}
    for kind in "qkv":
        scale = page.locator(f"#{kind}-composition-part .plot").evaluate(limits)
        assert scale == pytest.approx([-max(largest.values()), max(largest.values())])
    assert min(largest.values()) < 0.8 * max(largest.values())


def test_each_download_holds_the_numbers_above_it(page):
    def rows_of(figure):
        return tlc.read_csv(downloaded(page, figure.locator("[data-csv]").click))

    n_compared = 0
    for figure in page.locator("figure.table:has(.dataframe)").all():
        held = rows_of(figure).select_dtypes("number")
        for cells in figure.locator("tbody tr").all_inner_texts():
            shown = [float(cell) for cell in cells.split() if re.fullmatch(r"-?\d+\.\d{3}", cell)]
            is_held = [((held - number).abs() < 6e-4).any(axis=1) for number in shown]
            assert not shown or pd.concat(is_held, axis=1).all(axis=1).any(), cells
            n_compared += len(shown)
    assert n_compared > 100
    figure = page.locator("#residual-subspaces-part figure")
    for name, line in figure.locator(".plot").evaluate("plot => plot._fullData.map(({ name, y }) => [name, [...y]])"):
        assert rows_of(figure)[name].tolist() == pytest.approx(line, abs=1e-5)


def test_the_costs_in_the_headline_are_at_its_evidence(page):
    for finding in page.locator("#findings li").all()[:2]:
        costs = [float(cost) for cost in re.findall(r"-?\d+\.\d\d", finding.inner_text())]
        table = page.locator(f"{finding.locator('a').get_attribute('href')} table").first
        rises = [float(cell) for cell in table.locator("td:nth-child(3)").all_inner_texts()]
        assert len(costs) > 1 and all(min(abs(cost - rise) for rise in rises) < 0.006 for cost in costs)


def test_the_one_prediction_has_the_diagram_and_its_panels(page):
    glide_to(page, page.locator('#diagram .node[data-name="L0H1"]').first, click=True)
    assert page.locator(".panel:visible").get_attribute("id") == "panel-L0H1"
    assert "The top prediction of mini-2l" in page.inner_text("#prediction-findings")


def test_copied_bigrams_keep_tokens_and_numbers_apart(page, surveyed):
    copy = "cell => { getSelection().selectAllChildren(cell); return getSelection().toString(); }"
    words = page.locator("#bigrams td").nth(1).evaluate(copy).split()
    assert words[1::2] == [f"({logit:.1f})" for logit in surveyed.results["bigrams"].df["logit"][:6]]


def test_the_search_marks_matches_says_what_it_covers_and_survives_back(browser, surveyed, tmp_path):
    path = part_of_a_report(surveyed, tmp_path / "a.html", skip_trigrams=surveyed.results["skip_trigrams"])
    page, faults = opened(browser, path)
    rows = page.locator("#skip-trigrams tbody tr:not([hidden])")
    page.select_option("#head", "L1H3")
    assert set(rows.locator("td:first-child").all_inner_texts()) == {"L1H3"}
    page.select_option("#head", "")
    everything = rows.count()
    assert f"only the {everything:,} rows listed" in page.inner_text("#coverage")
    page.fill("#search", "self ")
    found = rows.all_inner_texts()
    assert 0 < len(found) < everything and all("self" in text.lower() for text in found)
    assert rows.filter(has=page.locator("mark")).count() == len(found)
    assert {text.lower() for text in page.locator("mark").all_text_contents()} == {"self"}

    (tmp_path / "other.html").write_text("elsewhere")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    page.wait_for_selector("mark", timeout=20_000)
    assert page.input_value("#search") == "self " and rows.all_inner_texts() == found
    page.fill("#search", "(")  # It is text, and no pattern.
    assert rows.count() > 0

    triples = surveyed.results["skip_trigrams"].df[["source", "destination", "out"]]
    for typed, text in ((" ", " "), ("    ", "    "), (r"\n", "\n"), (r"\n  ", "\n  ")):
        page.fill("#search", typed)
        assert 0 < rows.count() == sum(any(text in token for token in row) for row in triples.to_numpy()) < everything

    page.fill("#search", "")
    box = page.locator(".scroll:has(#skip-trigrams)")
    assert box.evaluate("box => (box.scrollTop = 900, box.scrollTop)") == 900
    page.select_option("#head", "L1H3")
    assert box.evaluate("box => box.scrollTop") == 0 and faults == []


def test_a_cut_table_says_so_and_downloads_whole(browser, surveyed, mini_1l, library_text, tmp_path):
    bugs = tlc.skip_trigram_bugs(mini_1l, library_text, n_sources=20, max_tokens=256)
    page, faults = opened(browser, part_of_a_report(surveyed, tmp_path / "a.html", skip_trigram_bugs=bugs))
    count = len(bugs.df)
    assert f"{count} found" in page.inner_text("#findings") and page.locator("tbody tr").count() == 50
    assert page.inner_text("figcaption .title") == f"Skip-trigram bugs: the first 50 of {count} rows"
    whole = pd.read_csv(downloaded(page, page.get_by_role("button", name="CSV").click))
    assert list(whole["out_id"]) == list(bugs.df["out_id"]) and list(whole["cost"]) == pytest.approx(bugs.df["cost"])
    assert faults == []


def test_only_induction_heads_are_marked_in_their_corner(page, circuit):
    plot = page.locator("#positivity-plane-part .plot")
    groups = dict(plot.evaluate("plot => plot.data.map((trace) => [trace.name, trace.hovertext])"))
    assert set(groups["induction heads"]) == set(map(str, circuit.heads)) and "L1H3" in groups["other heads"]
    assert "induction heads" in plot.locator(".legend").text_content()


def test_scores_from_0_to_1_have_that_scale(page, surveyed):
    limits = "plot => [plot._fullData[0].zmin, plot._fullData[0].zmax]"
    assert surveyed.results["induction_scores"].tensor.max() < 0.99
    assert page.locator("#induction-scores-part .plot").evaluate(limits) == [0, 1]


def test_pointing_chooses_a_head_and_a_click_holds_it_across_the_others(page):
    figure = page.locator("#attention-on-repeats-part > figure")
    view = figure.locator(".attention")
    chosen, reset = (
        view.locator("figure:has(canvas[style*='box-shadow'])"),
        view.get_by_role("button", name="All heads"),
    )
    view.evaluate("view => view.scrollIntoView({ block: 'center' })")
    glide_to(page, reset, click=True)
    chosen.wait_for(state="detached")
    glide_to(page, view.locator("[data-head=L1H0]"))
    chosen.filter(has_text="L1H0").wait_for()

    glide_to(page, view.locator("[data-head=L0H1]"), click=True)
    glide_to(page, view.locator("[data-head=L1H7]"))
    glide_to(page, view.locator(".tokens button").nth(20))
    view.locator(".tokens button[style*='box-shadow']").wait_for()
    assert chosen.all_inner_texts() == ["L0H1"]
    saved = downloaded(page, lambda: glide_to(page, figure.get_by_role("button", name="SVG"), click=True))
    assert set(re.findall(r"L\dH\d", " ".join(ElementTree.parse(saved).getroot().itertext()))) == {"L0H1"}

    glide_to(page, reset, click=True)
    chosen.wait_for(state="detached")


def test_a_label_is_nearest_its_own_head_and_the_second_copy_is_marked(page):
    view = page.locator("#attention-on-repeats-part .attention")
    label = view.locator("figcaption").first.bounding_box()
    own, *others = (canvas.bounding_box() for canvas in view.locator("figure canvas").all())
    below = next(box for box in others if box["y"] > own["y"])
    assert label["y"] - own["y"] - own["height"] + 8 < below["y"] - label["y"] - label["height"]
    assert view.locator(".second-copy + button").inner_text() == view.locator(".tokens button").nth(1).inner_text()
    assert page.locator("#attention-on-text-part .second-copy").count() == 0


def test_the_circuit_table_gives_the_rise_that_the_sweep_gives(page, surveyed):
    table = page.locator("#induction-circuit-part table").last
    cells = table.locator("tbody tr").first.locator("td").all_inner_texts()
    row = dict(zip(table.locator("th").all_inner_texts(), cells, strict=True))
    swept = surveyed.results["ablation_sweep"].df.set_index("head")["change"]
    assert float(row["rise in loss"]) == pytest.approx(swept[row["head"]], abs=1e-3)


def test_the_largest_paths_are_in_the_order_of_their_bars(page):
    bars = page.locator("#logit-paths-part .bars .point")
    lengths = bars.evaluate_all("bars => bars.map((bar) => bar.getBBox().width)")
    assert len(lengths) == 16 and all(a >= b - 1 for a, b in zip(lengths, lengths[1:], strict=False))


def test_findings_link_to_their_evidence_and_the_menu_stays_in_view(page):
    findings = page.locator("#findings li")
    targets = [link.get_attribute("href") for link in findings.locator("a").all()]
    assert len(targets) == findings.count() and all(page.locator(f"{target} figure").count() for target in targets)
    findings.first.locator("a").click()
    page.wait_for_selector("nav a[aria-current]:text('Ablations')")
    menu, evidence = page.locator("nav").bounding_box(), page.locator(targets[0]).bounding_box()
    assert menu["y"] == 0 and menu["height"] <= evidence["y"] < 100


def test_no_code_reaches_the_reader_and_the_terms_are_explained(page):
    prose = " ".join(page.locator("main p, th, figcaption .title, #findings").all_text_contents())
    assert "nats" in prose and re.findall(r"\w+_\w+|\w+=|True|False|None", prose) == []
    assert {"L1H0", "nats", "×11"} <= set(page.locator(".terms dt").all_inner_texts())


def test_each_figure_saves_with_its_title(page):
    assert page.locator("main figure:not(.table, [data-head]):not(:has([data-image=png]))").count() == 0
    for figure in (page.locator("#ablation-sweep-part figure"), page.locator("#attention-on-text-part > figure")):
        drawing = ElementTree.parse(downloaded(page, figure.get_by_role("button", name="SVG").click))
        text = " ".join(drawing.getroot().itertext())
        assert figure.locator(".title").inner_text() in text and "L1H7" in text
        picture = downloaded(page, figure.get_by_role("button", name="PNG").click).read_bytes()
        assert picture.startswith(b"\x89PNG") and len(picture) > 20_000


def test_rows_built_in_the_browser_download_as_text_and_numbers(page):
    rows = [["=A1", -1.5], ["NA", 2], ["-1.5", 3], [' a,"b"\n', 4]]
    path = downloaded(page, lambda: page.evaluate("rows => tlc.downloadCsv('rows', ['token', 'x'], rows)", rows))
    assert pd.read_csv(path).to_numpy().tolist() == [["'=A1", -1.5], ["'NA", 2], ["'-1.5", 3], [' a,"b"\n', 4]]


def test_on_a_phone_the_page_fits_and_hidden_columns_are_named(page):
    cue = page.locator("#induction-circuit-part .more").last
    assert cue.is_hidden()
    page.set_viewport_size(PHONE)
    try:
        page.wait_for_function("width => document.documentElement.scrollWidth <= width", arg=PHONE["width"])
        cue.wait_for()
        further = page.locator("nav .further")
        page.locator("nav").evaluate("menu => menu.scrollTo(0, 0)")
        further.wait_for()
        assert further.bounding_box()["x"] < PHONE["width"] - 20
        page.locator("nav").evaluate("menu => menu.scrollTo(menu.scrollWidth, 0)")
        further.wait_for(state="hidden")
        assert "rise, V edge cut" in cue.inner_text() and "role" not in cue.inner_text()
    finally:
        page.set_viewport_size(LAPTOP)
        cue.wait_for(state="hidden")


def test_markup_in_tokens_is_shown_and_not_obeyed(browser, marked_up_model, tmp_path):
    views = [tlc.attention(marked_up_model, MARKUP)._repr_html_() for _ in range(2)]
    (tmp_path / "views.html").write_text(
        f"<meta charset='utf-8'>{''.join(views)}<p id='after'>end</p>", encoding="utf-8"
    )
    for path in (tlc.report(marked_up_model, MARKUP).save(tmp_path / "report.html"), tmp_path / "views.html"):
        page, faults = opened(browser, path)
        assert "<b></script>&amp;<img␣src=x><!--↵␣\\xe2\\x80\\x99" in page.locator(".attention").first.text_content()
        assert page.locator(".attention").count() == 2 and page.locator("img, .attention b").count() == 0
        assert faults == []
    assert page.locator("#after").inner_text() == "end"
