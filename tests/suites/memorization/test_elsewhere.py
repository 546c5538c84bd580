"""The scan on vLLM, and its report in Chromium."""

import pytest

from tests import vllm_support
from tests.models.contract.backends import VLLM
from tests.report.test_html_browser import MARKUP, browser, show  # noqa: F401
from tests.suites.memorization.library import LEARNT


@pytest.mark.vllm
def test_vllm_gives_torchs_numbers_under_top_k_and_early_stop(scan, request):
    VLLM.prepare(request.config)
    rows = [{"text": LEARNT[:150] + " and then something else, which it never saw."}]
    options = {"top_k": 40, "temperature": 0.8, "early_stop": True, "stride": 15}
    engine = {"backend": "vllm", "engine_arg": vllm_support.ENGINE_ARGS, "gpu_mem": 0.1}
    ours, theirs = scan(rows, **options).samples(), scan(rows, **options, **engine).samples()
    assert 0 < ours["is_memorized_whole_words"].sum() < len(ours)
    assert list(theirs["is_memorized_whole_words"]) == list(ours["is_memorized_whole_words"])
    for a, b in zip(ours["target_log_probs"], theirs["target_log_probs"], strict=True):
        assert list(b) == pytest.approx(list(a), abs=1e-3)


@pytest.mark.browser
def test_the_page_shows_strips_and_keeps_text_as_text(scan, tiny_model, show):  # noqa: F811
    run = scan([{"id": MARKUP, "title": MARKUP, "text": MARKUP * 2}], model=tiny_model, tau=1e-300)
    page = show(run, view={"viewport": {"width": 380, "height": 700}})
    assert page.locator("h3 bdi").text_content() == MARKUP
    assert page.locator("blockquote").text_content() == MARKUP * 2
    assert MARKUP[:60] in page.locator("blockquote mark").text_content()
    assert page.locator("path.hotter, path.hottest").first.bounding_box()["width"] > 0
    assert page.evaluate("[window.hit, document.documentElement.scrollWidth]") == [None, 380]
