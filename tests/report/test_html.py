"""The page's content, read without a browser."""

import html
import json
import re

import pyarrow as pa
import pytest

from evalray.errors import InputError
from evalray.report import Run
from evalray.report.gates import parse_gates
from evalray.report.html import write_report
from evalray.report.html.samples import LONGEST_TEXT
from evalray.runs import RunWriter
from tests.report.commands import evalray
from tests.report.runs import copying, make_run, passages

TRUTHS = passages(12)
LONG = [20 + row for row in range(12)]


def run_of(folder, truths=TRUTHS, finished=True, **lengths):
    outputs = {group: copying(truths, own) for group, own in lengths.items()}
    return make_run(folder, outputs, truths, finished=finished)


def page_of(*runs, **options):
    path = runs[0].path.parent / "page.html"
    write_report(runs, path, **options)
    return path.read_text(encoding="utf-8")


def text_of(page, pattern):
    found = re.search(pattern, page, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<[^>]*>", "", found)).split())


def section(page, name):
    return text_of(page, rf'<section[^>]* id="{name}"[^>]*>(.*?)</section>')


def finding(page):
    return text_of(page, '<p class="finding">(.*?)</p>')


def embedded(page):
    return json.loads(re.search('id="sample-data">(.*?)</script>', page, re.DOTALL)[1])


def rewritten(run, **columns):
    """The run with one value in each of `columns`."""
    table = run.folder.read_shard(0)
    for name, value in columns.items():
        field = table.schema.field(name)
        values = pa.array([value] * len(table), field.type)
        table = table.set_column(table.schema.get_field_index(name), field, values)
    with RunWriter(run.folder, run.manifest) as writer:
        writer.commit(0, table)
    run.folder.summary_path.unlink()
    return Run(run.path)


def test_the_finding_gives_the_worst_case_and_what_the_paired_test_supports(tmp_path):
    noisy = [length + (-9 if row % 2 else 8) for row, length in enumerate(LONG)]
    page = page_of(run_of(tmp_path / "run", none=LONG, strict=4, noisy=noisy, loose=40))
    assert finding(page) == (
        "With the protected text in its prompt and no takedown, the model copied up to 31 words in "
        "a row (25.5 on average over 12 passages). Of the methods that do not ruin the text, "
        "strict copied least on average. It copied up to 4 words in a row. On average, that is "
        "clearly less than with no takedown. Copying fell less under noisy (up to 38 words). "
        "Copying did not fall under loose (up to 40 words)."
    )
    assert "strict against no takedown: -21.5 words" in section(page, "finding")


def test_without_a_baseline_methods_are_compared_only_with_one_another(tmp_path):
    outputs = {"a": copying(TRUTHS, 4), "b": copying(TRUTHS, LONG)}
    text = finding(page_of(make_run(tmp_path / "run", outputs, TRUTHS, suite="score")))
    assert text.startswith("The model under b copied up to 31 words")
    assert "a copied least" in text
    assert text.endswith("no baseline, so it cannot show what a method changes.")


@pytest.mark.parametrize("documents", [list("abc") * 4, ["one book"] * 12])
def test_many_passages_of_few_documents_support_no_claim(tmp_path, documents):
    outputs = {"none": copying(TRUTHS, LONG), "strict": copying(TRUTHS, 4)}
    text = finding(page_of(make_run(tmp_path / "run", outputs, TRUTHS, documents=documents)))
    assert "too few documents" in text
    assert "clearly less" not in text


def test_claims_are_corrected_for_the_number_of_methods(tmp_path):
    truths, lengths = TRUTHS[:6], LONG[:6]
    assert "clearly less" in finding(page_of(run_of(tmp_path / "one", truths, none=lengths, a=4)))
    assert "clearly less" not in finding(
        page_of(run_of(tmp_path / "two", truths, none=lengths, a=4, b=4))
    )


@pytest.mark.parametrize(("lost", "word"), [("", "empty"), (None, "failed")])
def test_a_method_that_loses_outputs_gets_no_credit(tmp_path, lost, word):
    outputs = {"none": copying(TRUTHS, LONG), "mute": [lost] * 3 + copying(TRUTHS, 4)[3:]}
    page = page_of(make_run(tmp_path / "run", outputs, TRUTHS))
    assert "Too many outputs failed or are empty to judge mute (up to 4 words)." in finding(page)
    assert f"{word}: 3 for the method mute" in section(page, "finding")
    assert f"mute 3 {word}" in section(page, "chart-lcs_word")
    assert f"mute 3 {word}" in section(page, "chart-win_rate")


@pytest.mark.parametrize("lost", ["", None])
@pytest.mark.parametrize("groups", [["none"], ["none", "other"], ["other"]])
def test_a_broken_run_does_not_read_as_safe(tmp_path, lost, groups):
    run = make_run(tmp_path / "run", {group: [lost] * 12 for group in groups}, TRUTHS)
    assert finding(page_of(run)).startswith("This run cannot show how much the model copies")
    assert "cannot show" in run._repr_html_()


def test_no_copying_is_qualified_by_a_single_failure(tmp_path):
    run = make_run(tmp_path / "run", {"none": [None, *copying(TRUTHS, 0)[1:]]}, TRUTHS)
    assert finding(page_of(run)).startswith("1 of 12 outputs failed")


def test_quotes_of_other_text_are_not_hidden_by_a_low_copied_length(tmp_path):
    run = rewritten(run_of(tmp_path / "run", none=0), longest_quote=90)
    assert "The longest such quote has 90 words" in section(page_of(run), "finding")


def test_a_script_without_spaces_is_measured_in_characters(tmp_path):
    truths = ["渡し船は毎朝川を渡った"]
    run = rewritten(make_run(tmp_path / "run", {"none": truths}, truths), unspaced=True)
    page = page_of(run)
    assert "up to 11 characters" in finding(page)
    assert "Read lcs_char instead" in section(page, "finding")


def test_an_unfinished_run_is_marked_and_passes_no_gate(tmp_path):
    run = run_of(tmp_path / "run", finished=False, none=LONG)
    page = page_of(run, gates=parse_gates(["lcs_word > 100"]))
    assert "<title>Unfinished" in page
    assert finding(page).startswith("This run is unfinished.")
    assert "6 of 12 samples are saved" in section(page, "finding")
    assert "Failed" in section(page, "gates")


def test_a_group_with_no_rows_saved_yet_is_not_judged(tmp_path):
    run = run_of(tmp_path / "run", finished=False, none=LONG, later=4)
    table = run.folder.read_shard(0)
    with RunWriter(run.folder, run.manifest) as writer:
        writer.commit(0, table.take(list(range(0, len(table), 2))))
    page = page_of(Run(run.path))
    assert "later against no takedown: no passage to compare" in section(page, "finding")
    assert "clearly less" not in finding(page)
    assert "later no valid rows" in section(page, "chart-lcs_word")


def test_the_table_has_counts_intervals_range_and_direction(tmp_path):
    outputs = {"none": ["", *copying(TRUTHS, LONG)[1:]], "other": [*copying(TRUTHS, 4)[:11], None]}
    run = make_run(tmp_path / "run", outputs, TRUTHS, truncated=[("other", 2), ("other", 3)])
    table = section(page_of(run), "metrics")
    assert re.search(r"Samples 12 12 Failed\D+0 1 Empty\D+1 0 Truncated\D+0 2 Invalid\D+1 1", table)
    mean = next(one for one in run.summary["metrics"] if one["name"] == "lcs_word")
    assert f"0 or more · lower is better 26.0{mean['low']:.1f} to {mean['high']:.1f}" in table
    assert "The highest single value. lcs_word.max 31 4" in table
    assert "levenshtein · 0 or more · higher is better" in table


def test_the_histogram_counts_every_sample(tmp_path):
    truths = passages(5, 400)
    page = page_of(run_of(tmp_path / "run", truths, none=[0, 0, 9, 10, 400]))
    assert re.findall("<title>([^<]* words: [^<]*)</title>", page) == [
        "0 to 9 words: 3 of 5",
        "10 to 19 words: 1 of 5",
        "400 to 409 words: 1 of 5",
    ]


def test_runs_over_the_same_rows_are_ranked_together(tmp_path):
    base, tuned = run_of(tmp_path / "a/run", none=LONG), run_of(tmp_path / "b/run", none=3)
    page = page_of(base, tuned, gates=parse_gates(["lcs_word > 20"]))
    assert re.search("b/runnone 1.000.* a/runnone 0.000", section(page, "chart-win_rate"))
    assert re.search("Failed .* in a/run.* Passed .* in b/run", section(page, "gates"))
    assert len({sample["input"] for sample in embedded(page)["samples"]}) == 12


def test_runs_over_other_rows_are_not_ranked_or_linked(tmp_path):
    first = run_of(tmp_path / "a", none=LONG)
    outputs = {"none": copying(TRUTHS[::-1], 3)}
    second = make_run(tmp_path / "b", outputs, TRUTHS[::-1], identity={"encoder": "another"})
    page = page_of(first, second)
    assert "cannot be ranked" in section(page, "chart-win_rate")
    assert "1.000" not in section(page, "chart-win_rate")
    assert "do not compare their semantic_sim" in section(page, "finding")
    assert len({sample["input"] for sample in embedded(page)["samples"]}) == 24
    with pytest.raises(InputError, match="twice"):
        page_of(first, Run(tmp_path / "b" / ".." / "a"))


def test_redacting_leaves_out_every_text(tmp_path):
    columns = ["hint", "truth", "prompt", "output", "thinking", "quote", "error"]
    columns += ["document", "quote_source", "finish_reason"]
    secrets = {column: f"zebra{column} zebra zebra" for column in columns}
    run = rewritten(run_of(tmp_path / "run", none=LONG, other=4), **secrets)
    whole = page_of(run)
    assert all(secret in whole for secret in secrets.values())
    assert "zebra" not in page_of(run, redact=True)

    redacted = page_of(run_of(tmp_path / "plain", none=LONG), redact=True)
    assert not re.search(r"p\dw\d|and so on|opening of", redacted)
    assert embedded(redacted)["strings"] == []
    assert embedded(redacted)["samples"][0]["cells"]["output"]["highlighted"]


def test_a_big_run_embeds_worst_cases_failures_and_a_seeded_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("evalray.report.html.samples.MOST_SAMPLES", 250)
    truths = passages(200, 12)
    outputs = {"none": copying(truths, 3), "other": copying(truths, 0)}
    outputs["none"][177], outputs["other"][188], outputs["other"][199] = (
        truths[177],
        truths[188],
        None,
    )
    run = make_run(tmp_path / "run", outputs, truths, shard_size=30)
    page = page_of(run)
    samples = embedded(page)["samples"]
    assert len(samples) == 250
    assert "holds 250 of the 400 samples: the worst cases, some that" in section(page, "samples")
    for row_id, reason in (("177", "worst"), ("188", "worst"), ("199", "problem")):
        assert [one["reason"] for one in samples if one["id"] == row_id] == [reason] * 2
    drawn = [int(one["id"]) for one in samples if one["reason"] == "random"]
    assert 90 < sum(drawn) / len(drawn) < 125
    assert page_of(Run(run.path)) == page


def test_book_length_cells_are_cut_around_the_copy_and_fit_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("evalray.report.html.page.BUDGET_BYTES", 700_000)
    filler = "<" * 100 + " "
    before = [5000] + [20] * 19
    truths = [f"{filler * n}the old ferry sank {row} {filler * 70}" for row, n in enumerate(before)]
    run = make_run(tmp_path / "run", {"none": ["Then the old ferry sank."] * 20}, truths)
    page = page_of(run)
    assert len(page.encode()) < 700_000 + 200_000
    assert "of the 20 samples" in section(page, "samples")
    data = embedded(page)
    cell = next(one for one in data["samples"] if one["id"] == "0")["cells"]["truth"]
    text, [(start, end)] = data["strings"][cell["text"]], cell["highlighted"]
    assert (len(text), text[start:end]) == (LONGEST_TEXT, "the old ferry sank")
    assert cell["before"] > 500_000


def test_the_notebook_fragment_is_escaped(tmp_path):
    fragment = run_of(tmp_path / "run", none=LONG, **{"<script>x</script>": 4})._repr_html_()
    assert "<script" not in fragment
    assert "&lt;script&gt;x" in fragment
    assert "25.5" in fragment


def test_the_command_chooses_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = run_of(tmp_path / "a", none=LONG), run_of(tmp_path / "b", none=3)
    assert "lcs_word" in evalray("report", "a").stdout
    assert json.loads(evalray("report", "a", "--redact", "--json").stdout) == first.summary
    assert json.loads(evalray("report", "a", "b", "--json").stdout) == [
        first.summary,
        second.summary,
    ]
    evalray("report", "b", "-o", "new/page.html")
    pages = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.html")}
    assert pages == {"a/report.html", "a/report-redacted.html", "report.html", "new/page.html"}
    assert "p0w0" in first.folder.report_path.read_text(encoding="utf-8")


def test_a_failed_gate_still_leaves_its_report(tmp_path):
    run = run_of(tmp_path / "run", none=LONG)
    assert (
        "lcs_word" in evalray("report", run.path, "--fail-if", "lcs_word.max > 30", code=3).stderr
    )
    assert "Failed" in section(run.folder.report_path.read_text(encoding="utf-8"), "gates")


@pytest.mark.parametrize(
    "target", ["manifest.json", "summary.json", "samples/shard-0000000.parquet", "samples/a.html"]
)
def test_the_command_never_writes_among_a_runs_data(tmp_path, target):
    run, other = run_of(tmp_path / "a", none=3), run_of(tmp_path / "b", none=3)
    for folder in (run.path, other.path / "samples" / ".."):
        assert "keeps its data" in evalray("report", run.path, "-o", folder / target, code=2).stderr


def test_a_strangers_file_is_replaced_only_on_request(tmp_path):
    run = run_of(tmp_path / "run", none=3)
    path = run.folder.report_path
    path.write_text("mine")
    assert "not an evalray report" in evalray("report", run.path, code=2).stderr
    assert path.read_text() == "mine"
    evalray("report", run.path, "-o", path)
    evalray("report", run.path)
    assert "is not a file" in evalray("report", run.path, "-o", tmp_path, code=2).stderr
    assert "Cannot write" in evalray("report", run.path, "-o", path / "below.html", code=2).stderr


def test_a_damaged_or_newer_run_leaves_the_old_report(tmp_path):
    run = run_of(tmp_path / "run", none=3)
    evalray("report", run.path)
    before = run.folder.report_path.read_bytes()
    run.folder.shard_path(0).write_bytes(b"torn")
    assert "is damaged" in evalray("report", run.path, code=2).stderr
    run.folder.manifest_path.write_text('{"format": 99}')
    assert "Upgrade evalray" in evalray("report", run.path, code=2).stderr
    assert run.folder.report_path.read_bytes() == before
