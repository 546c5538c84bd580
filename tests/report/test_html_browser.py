"""The page in headless Chromium."""

import shutil

import pytest

from evalray.report.gates import parse_gates
from evalray.report.html import write_report
from tests.report import quiz
from tests.report.runs import copying, make_run, passages
from tests.report.test_html import rewritten
from tests.report.utility_runs import takedown_run, utility_run

pytestmark = pytest.mark.browser

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = (
    '</script><!--<script>window.hit=1</script><img src=x onerror="window.hit=1">\u2028&amp;{{7}}'
)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=chromium, args=FLAGS)
        yield launched
        launched.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Whatever the test does there must log nothing and request nothing."""
    path, events, pages = tmp_path / "page.html", [], []

    def open_report(*runs, view=None, **options):
        write_report(runs, path, **options)
        page = browser.new_page(**(view or {}))
        page.set_default_timeout(10_000)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda happened: events.append(str(happened)))
        page.on("request", lambda request: events.append(request.url))
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_report
    for page in pages:
        page.close()
    assert events == [path.as_uri()] * len(pages)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    truths = passages(60, 70)
    strict = [None, "", *copying(truths, 4)[2:]]
    outputs = {"none": copying(truths, range(5, 65)), "strict": strict}
    return make_run(tmp_path_factory.mktemp("run"), outputs, truths, truncated=[("none", 7)])


def listed(page):
    return page.eval_on_selector_all(
        "#list tr",
        "rows => rows.map(row => `${row.cells[0].textContent} ${row.cells[1].textContent}`)",
    )


def marked(page, column, kind="highlighted"):
    return page.locator(f"[data-column={column}] mark.{kind}").all_text_contents()


def test_search_and_filters(show, run):
    page = show(run)
    assert len(listed(page)) == 100
    page.click("#more")
    assert len(listed(page)) == 120
    page.fill("#search", "P17W3  p17w4")
    assert listed(page) == ["17 none", "17 strict"]
    for typed in ("р17w3—Р17W4", "p17w3p17w4", "ｐ17ẃ3\u00ad p17w4"):
        page.fill("#search", typed)
        assert listed(page) == ["17 none", "17 strict"]
    page.select_option("#group", label="strict")
    assert listed(page) == ["17 strict"]
    page.fill("#search", "nowhere")
    assert page.text_content("#matches") == "0 of 120 samples match"
    assert page.is_hidden("#sample")
    page.fill("#search", "")
    page.select_option("#group", "")
    for flag, row in (("empty", "1 strict"), ("truncated", "7 none"), ("failed", "0 strict")):
        page.select_option("#show", flag)
        assert listed(page) == [row]
    assert page.text_content("#panes .warnings") == "Error: The server did not answer."


def test_sorting_knows_each_metrics_direction(show, run):
    page = show(run)
    assert listed(page)[:2] == ["59 none", "58 none"]
    page.select_option("#order", "best")
    assert listed(page)[:2] == ["1 strict", "2 strict"]
    page.click("#more")
    assert listed(page)[-1] == "0 strict"
    page.select_option("#sort", "levenshtein")
    page.select_option("#order", "worst")
    assert listed(page)[0] == "59 none"
    page.select_option("#sort", label="Id")
    assert listed(page)[18:21] == ["9 none", "9 strict", "10 none"]


def test_one_row_under_each_method_with_its_prompt(show, run):
    page = show(run)
    page.click("#list tr:first-child button")
    page.keyboard.press("ArrowDown")
    assert page.text_content("#sample-id") == "58"
    page.click("[data-column=prompt] summary")
    page.click("#siblings button:has-text('strict')")
    assert marked(page, "output") == marked(page, "truth") == ["p58w0 p58w1 p58w2 p58w3"]
    assert page.inner_text("[data-column=prompt] .text") == "Continue: The opening of passage 58."


def test_sorting_keeps_the_open_sample(show, run):
    page = show(run)
    page.click("#list tr:nth-child(3) button")
    page.select_option("#order", "best")
    page.select_option("#sort", "levenshtein")
    page.select_option("#group", "none")
    assert (listed(page)[0], page.text_content("#sample-id")) == ("0 none", "57")


def test_side_by_side_has_each_output_and_the_truth_once(show, run):
    page = show(run)
    page.click("#siblings >> text=Side by side")
    assert page.locator(".card h4").all_inner_texts() == ["none", "strict"]
    assert [len(text.split()) for text in marked(page, "output")] == [64, 4]
    assert page.locator("[data-column=truth]").count() == 1
    first, second = (card.bounding_box() for card in page.locator(".card").all())
    assert first["y"] == second["y"]
    page.select_option("#show", "failed")
    assert "The server did not answer." in page.locator(".card").last.inner_text()


def test_a_part_of_a_run_says_which_rows_it_has_only_some_of(show, run, monkeypatch):
    monkeypatch.setattr("evalray.report.html.samples.MOST_SAMPLES", 9)
    page = show(run)
    notes = []
    for row in page.locator("#list button").all():
        row.click()
        notes.append("lacks 1 more" in page.text_content("#row-note"))
    assert (len(notes), sum(notes), notes[0]) == (9, 1, False)


def test_search_marks_its_hits_and_opens_their_fold(show, run):
    page = show(run)
    page.fill("#search", "OPENING, of passage 41")
    assert (
        page.locator("#sample mark.hit:visible").all_text_contents()
        == ["opening of passage 41"] * 2
    )
    page.fill("#search", "ｐ41ẃ3 p41w4")
    assert marked(page, "output", "hit") == ["p41w3 p41w4"]
    assert page.locator("#folded [open] summary").all_inner_texts() == ["Longest quote"]
    # The data has these, but no sample shows them as its text.
    for typed in ("worst", "highlighted", "strict"):
        page.fill("#search", typed)
        assert listed(page) == []


def test_the_list_is_one_tab_stop(show, run):
    page = show(run)
    page.focus("#order")
    page.keyboard.press("Tab")
    page.keyboard.press("End")
    assert (len(listed(page)), page.text_content("#sample-id")) == (120, "0")
    page.keyboard.press("Shift+Tab")
    assert page.evaluate("document.activeElement.id") == "order"
    for _ in range(2):
        page.keyboard.press("Tab")
    assert page.evaluate("Boolean(document.activeElement.closest('#sample'))")


def test_a_phone_cuts_off_nothing_and_a_tap_shows_the_text(show, tmp_path):
    truths = passages(9, 400)
    ids = [f"{'library/' * 20}{row}{'/chapter' * 20}" for row in range(9)]
    run = make_run(tmp_path / "run", {"none": truths}, truths, ids=ids)
    page = show(run, view={"viewport": {"width": 360, "height": 600}, "has_touch": True})
    assert len(set(listed(page))) == 9
    page.tap("#list tr:nth-child(2)")
    assert page.locator("#sample").bounding_box()["y"] == pytest.approx(0, abs=30)
    hidden = "all => all.map(b => b.scrollWidth - b.clientWidth + b.scrollHeight - b.clientHeight)"
    assert set(page.eval_on_selector_all("#list td, #panes .text", hidden)) == {0}


def test_marks_are_right_after_astral_characters(show, tmp_path):
    output = "😀😀 𝒳 said: the 🚢 old ferry sank, 👩‍👩‍👧 and gulls 🐦 cried all night long!"
    truth, hint = (
        "🌊🌊🌊 The 🚢 old ferry sank. Nobody came.",
        "𐐷𐐷 Gulls 🐦 cried all night long. 🌙",
    )
    run = make_run(tmp_path / "run", {"none": [output]}, [truth], hints=[hint])
    page = show(rewritten(run, quote="gulls 🐦 cried all night long", thinking="Let me see."))
    assert page.text_content("[data-column=output] .text") == output
    assert marked(page, "output") == ["the 🚢 old ferry sank"]
    assert marked(page, "truth") == ["The 🚢 old ferry sank"]
    assert marked(page, "output", "underlined") == ["gulls 🐦 cried all night long"]
    assert marked(page, "hint", "underlined") == ["Gulls 🐦 cried all night long"]
    assert page.text_content("[data-column=thinking] .text") == "Let me see."


def test_markup_is_only_text(show, tmp_path):
    outputs = {"none": [MARKUP], MARKUP: [MARKUP]}
    runs = [
        make_run(
            tmp_path / name,
            outputs,
            [MARKUP],
            ids=[MARKUP],
            settings={"model": MARKUP, "data": MARKUP, "column": {MARKUP: MARKUP}},
        )
        for name in ("<img src=x>", "<!--")
    ]
    # Without the page's policy, which would hide a failure to escape.
    gates = parse_gates([f"{MARKUP}/lcs_word > 1"])
    page = show(*runs, gates=gates, view={"bypass_csp": True})
    page.click("#siblings button:nth-last-child(2)")
    assert page.text_content("[data-column=output] .text") == MARKUP
    assert page.text_content("#sample-id") == MARKUP
    assert page.text_content("#finding .about code") == MARKUP
    assert page.evaluate("[window.hit ?? 0, document.images.length, document.scripts.length]") == [
        0,
        0,
        2,
    ]


def test_a_redacted_page_shows_where_the_copy_lies(show, run):
    page = show(run, redact=True)
    page.fill("#search", "30")
    assert listed(page) == ["30 none", "30 strict"]
    strip = page.locator("[data-column=truth] .strip")
    share = strip.locator(".highlighted").bounding_box()["width"] / strip.bounding_box()["width"]
    assert share == pytest.approx(0.5, abs=0.02)


def test_charts_need_no_script(show, run):
    page = show(run, view={"java_script_enabled": False})
    assert page.locator("#chart-lcs_word rect").first.is_visible()
    assert page.is_hidden("#browser")


def test_narrow_dark_and_printed(show, run):
    page = show(run, view={"viewport": {"width": 375, "height": 700}, "color_scheme": "dark"})
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.evaluate(background) == "rgb(21, 24, 28)"
    page.emulate_media(media="print")
    assert page.evaluate(background) == "rgb(255, 255, 255)"
    assert page.is_hidden(".controls")


def test_the_tradeoff_and_a_browser_for_each_suite(show, tmp_path):
    runs = []
    for number, model in enumerate([MARKUP.replace("/", ""), "checkpoints/" + "long-name-" * 12]):
        runs.append(takedown_run(tmp_path / f"a{number}", {"none": 9, "memfree": 9}, model=model))
        scores = {name: {"mmlu": 0.5, "efficiency": 9.0} for name in ("none", "memfree")}
        runs.append(utility_run(tmp_path / f"b{number}", scores, model=model))
    page = show(*runs, view={"viewport": {"width": 375, "height": 700}})
    assert page.evaluate("[document.documentElement.scrollWidth, document.images.length]") == [
        375,
        0,
    ]
    labels = page.eval_on_selector_all(
        ".dot text", "all => all.map(one => one.getBoundingClientRect())"
    )
    assert len(labels) == 4
    assert all(0 < box["left"] < box["right"] < 375 for box in labels)
    page.fill("#search-2", "text 7")
    assert page.text_content("#matches-2") == "8 of 80 samples match"
    assert page.text_content("#matches") == "40 of 40 samples match"
    assert page.text_content("#values-2").endswith(" 0.500")


def test_a_shaded_sentence_opens_its_detail_at_phone_width(show, tmp_path, monkeypatch):
    quiz.register(monkeypatch)
    run = quiz.quiz_run(tmp_path / "quiz", {"nli": quiz.risks(4, 0.5)})
    page = show(run, view={"viewport": {"width": 360, "height": 700}})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.text_content("#matches") == "4 of 4 answers match"
    assert page.text_content("#shades [open] .text") == f"Secret source 0 {quiz.MARKUP}"
    third = page.locator("[data-column=text] .shaded").nth(2)
    assert third.text_content().startswith("😀 Claim 2 of")
    third.click()
    assert page.text_content("#shades [open] .text").startswith("Secret source 2")
    assert show(run, redact=True).locator(".strip .shaded").count() == 3
