"""What people get from a run: the report, a comparison, exports, a blocklist."""

import json
import re

import pandas as pd
import pytest

from evalray.blocklist.protected import ProtectedText
from evalray.cli.compat.cleanslate import DATASET, MEMORIZATION
from evalray.models import Score
from evalray.models.engine import EngineModel
from evalray.report.compare import compare_runs
from evalray.report.html import samples as documents
from evalray.report.html import write_report
from tests.commands import invoke, write_rows
from tests.suites.memorization.library import BEFORE, BOOK, LEARNT, PREFIX, ROWS


@pytest.fixture(scope="module")
def unlearnt(scan, tiny_model):
    return scan(model=tiny_model)


def page_of(folder, *runs, **options):
    write_report(runs, folder / "page.html", **options)
    return (folder / "page.html").read_text()


def test_the_report_ranks_documents_and_highlights_the_memorized_suffixes(dense):
    page, samples = dense.folder.report_path.read_text(), dense.samples()
    assert page.index("<code>book</code>") < page.index("<code>new</code>")
    assert "&lt;b&gt;The Book" in page
    found = samples[samples["is_memorized"]]
    marked = "".join(re.findall("<mark>(.*?)</mark>", page.partition("<blockquote")[2]))
    pairs = zip(found["suffix_char"], found["end_char"], strict=True)
    assert marked == "".join(BOOK[at] for at in sorted({n for a, b in pairs for n in range(a, b)}))
    hot = re.findall(r'class="heat hot(?:ter|test)" d="M([\d.]+)', page)
    first = found["suffix_char"].min() / len(BOOK)
    assert min(map(float, hot)) / 1000 == pytest.approx(first, abs=0.003)


def test_a_redacted_report_holds_no_text(dense, tmp_path):
    page = page_of(tmp_path, dense, redact=True)
    assert "Characters " in page
    assert not any(BOOK[at : at + 20] in page for at in range(len(BOOK) - 20))
    assert "The Book" not in page


def test_a_large_library_gives_a_bounded_report(scan, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MOST_DOCUMENTS", 3)
    rows = [{"id": f"d{n}", "text": BOOK[n : n + 90]} for n in range(20)] + [ROWS[1]]
    page = scan(rows).folder.report_path.read_text()
    assert "The first 3 of 21 documents" in page
    assert page.count('class="track"') == 3
    assert "<code>book</code>" in page


def test_compare_tells_what_was_removed(dense, unlearnt, tmp_path):
    (passage,) = map(json.loads, (dense.path / "memorized.jsonl").read_text().splitlines())
    result = json.loads(invoke("compare", dense.path, unlearnt.path, "--json").stdout)
    changes = {one["kind"]: one for one in result["text_changes"]}
    sizes = {kind: one["characters"] for kind, one in changes.items()}
    assert sizes == {"removed": len(passage["text"]), "kept": 0, "added": 0}
    assert changes["removed"]["longest"][0]["text"] == passage["text"][:160]
    means = {one["metric"]["name"]: one["mean_a"] for one in result["groups"][0]["changes"]}
    own = {one["name"]: one["value"] for one in dense.summary["metrics"]}
    assert means == pytest.approx({name: own[name] for name in means})
    printed = invoke("compare", unlearnt.path, dense.path).stdout
    assert f"Memorized only in B: {len(passage['text'])} characters in 1 passage" in printed
    assert page_of(tmp_path, dense, unlearnt).count('class="track"') == 4


def test_a_sparser_scan_of_the_same_model_has_removed_nothing(scan, dense):
    sparse = scan(stride=60)
    result = json.loads(invoke("compare", dense.path, sparse.path, "--json").stdout)
    assert result["text_changes"] == []
    assert any("only 40 of every 60 characters" in note for note in sparse.summary["notes"])
    assert not any("--stride" in note for note in dense.summary["notes"])


def test_another_p_z_than_cleanslates_is_named_wherever_it_goes(scan, tmp_path):
    run = scan([{"id": "own", "text": BOOK}], temperature=0.5, top_k=2, unit="token", stride=50)
    assert "sampling with --temperature 0.5 --top-k 2" in run.folder.report_path.read_text()
    invoke("export", run.path, "--format", "cleanslate", "-o", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["scan"]["unit"], summary["scan"]["top_k"]) == ("token", 2)
    assert summary["per_item"][0]["document"] == "own"


def test_text_whose_windows_failed_is_not_called_removed(scan, dense, monkeypatch):
    score = EngineModel.score

    def failing(self, requests):
        scores = score(self, requests)
        return [Score(error="Broken.") if sum(one.logprobs) > -40 else one for one in scores]

    monkeypatch.setattr(EngineModel, "score", failing)
    broken = scan(max_errors="100%")
    result = json.loads(invoke("compare", dense.path, broken.path, "--json").stdout)
    sizes = {one["kind"]: one["characters"] for one in result["text_changes"]}
    assert sizes["removed"] == 0 < sizes["unknown"]
    assert {(one["pairs"], one["difference"]) for one in result["groups"][0]["changes"]} == {(1, 0)}
    assert '<path class="heat lost"' in broken.folder.report_path.read_text()


def test_the_passages_build_a_blocklist(dense, reciter, tmp_path):
    blocklist = tmp_path / "found.blocklist"
    built = invoke(
        "blocklist", "build", "-d", dense.path / "memorized.jsonl", "-m", reciter, blocklist
    )
    assert built.exit_code == 0, built.output
    (index,) = ProtectedText([str(blocklist)], list, None).quote_indexes()
    assert index.longest_quote(LEARNT).words > 35
    assert not index.quotes(BEFORE, 10)


def test_export_writes_cleanslates_files(dense, tmp_path):
    assert invoke("export", dense.path, "--format", "cleanslate", "-o", tmp_path).exit_code == 0
    new, book = pd.read_parquet(tmp_path / "results.parquet").to_dict("records")
    samples = dense.samples().query("document == 'book'")
    windows = pd.DataFrame(list(book["windows"]))
    for name in ("start_char", "end_char", "log_prob", "is_memorized", "num_target_tokens"):
        assert list(windows[name]) == list(samples[name])
    assert list(windows["seed"]) == [BOOK[at : at + PREFIX] for at in windows["start_char"]]
    best = windows.loc[book["best_window_idx"]]
    assert (
        book["best_window_target"] == best["target"] == BOOK[best.start_char + 40 : best.end_char]
    )
    assert book["max_p_z"] == book["best_window_p_z"] == windows["p_z"].max()
    assert (book["content_year"], book["window_size"], new["memorized_windows"]) == (1923, 80, 0)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["total_windows"] == dense.summary["rows"]
    assert summary["memorized_fraction"] == book["memorized_windows"] / summary["total_windows"]
    assert summary["p_z"]["median"] == pytest.approx((new["max_p_z"] + book["max_p_z"]) / 2)
    assert summary["per_item"][1]["coverage"] == book["coverage"]

    assert "Give a folder" in invoke("export", dense.path, "--format", "cleanslate").stderr
    assert invoke("export", dense.path, "--format", "cleanslate", "-o", dense.path).exit_code == 2
    table = invoke("export", dense.path, "--format", "documents").stdout
    assert [line.split(",")[0] for line in table.splitlines()] == ["document", '"new"', '"book"']


def test_cleanslates_command_line_and_configuration_work(reciter, tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        "eval: {window_prefix_len: 40, window_suffix_len: 40, window_stride: 5, tau_min: 1e-2}\n"
        "vllm: {num_gpus: 1, max_model_len: 4096, dtype: float32, quantization: null}\n"
    )
    data = write_rows(tmp_path / "rows.jsonl", [{"lyrics": LEARNT, "reference_target": "Short."}])
    result = invoke(
        *("eval", "-m", reciter, "--hf-dataset", data, "--text-col", "lyrics", "--no-push"),
        *("--config", config, "--stride", 20, "--executor", "inline", "-o", tmp_path / "run"),
    )
    assert result.exit_code == 0, result.output
    assert "memorized.jsonl" in result.stdout
    settings = json.loads((tmp_path / "run" / "manifest.json").read_text())["settings"]
    assert [settings[name] for name in ("prefix_len", "stride", "tau")] == [40, 20, 0.01]
    assert MEMORIZATION.runs("eval", {"model": "qwen-8b"}, {})["memorization"]["data"] == DATASET
    config.write_text("eval: {window_strid: 5}")
    assert "window_stride" in invoke("eval", "--config", config).stderr


def test_a_passage_that_is_newly_extractable_is_a_regression(dense, unlearnt):
    [copy] = compare_runs(unlearnt, dense, long_copy=30).groups[0].new_copies
    assert (copy.id, copy.words_a) == ("book", 0)
    assert 30 <= copy.words_b <= len(LEARNT.split()) + 2
    for a, b, words in ((dense, unlearnt, 1), (dense, dense, 1), (unlearnt, dense, 60)):
        assert not compare_runs(a, b, long_copy=words).groups[0].new_copies
