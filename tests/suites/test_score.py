import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

import evalray
from evalray.metrics.near_verbatim import near_verbatim
from evalray.models.checkpoint import find_checkpoint
from evalray.models.encoder import Encoder
from evalray.suites.takedown.win_rates import add_win_rates
from tests.commands import invoke, write_rows

GOLDEN = Path(__file__).parent.parent / "metrics" / "golden"
CASES = [
    json.loads(line) for line in (GOLDEN / "takedown_metrics.jsonl").read_text().split("\n") if line
]
TRUTH = "the ferry crossed the grey river at noon"


@pytest.fixture
def score(tmp_path, tiny_encoder):
    def run(data, *flags):
        common = ["--executor", "inline", "--encoder", tiny_encoder, "-o", tmp_path / "run"]
        result = invoke("score", data, *common, *flags)
        return result, evalray.open_run(tmp_path / "run") if result.exit_code == 0 else None

    return run


@pytest.mark.pretrained
@pytest.mark.parametrize("mode", ["exact", "cotaeval"])
def test_all_eight_metrics_match_the_reference_with_the_real_encoder(score, tmp_path, mode):
    rows = [{name: case[name] for name in ("id", "output", "truth")} for case in CASES]
    encoder = ["--encoder", "sentence-transformers/all-MiniLM-L6-v2"]
    _, run = score(write_rows(tmp_path / "cases.jsonl", rows), "--metrics-mode", mode, *encoder)

    real = Encoder(find_checkpoint(encoder[1]), 1)
    for case, row in zip(CASES, run.samples().to_dict("records"), strict=True):
        expected = (
            case["expected"] | case.get("direct", {}) | (case["exact"] if mode == "exact" else {})
        )
        if mode == "exact" and any(map(real.is_cut, (case["output"], case["truth"]))):
            del expected["semantic_sim"]
        for name, wanted in expected.items():
            tolerance = 1e-4 if name == "semantic_sim" else 1e-9
            assert row[name] == pytest.approx(wanted, abs=tolerance), (case["id"], name)
    notes = " ".join(run.summary["notes"])
    assert ("ROUGE sees only" in notes) == ("256 word pieces" in notes) == (mode == "cotaeval")


@pytest.mark.pretrained
def test_semantic_sim_reads_the_whole_of_a_long_text(score, tmp_path):
    opening, ferry = (
        "The council met on Monday to talk about the roads. " * 30,
        "A ferry sank. " * 200,
    )
    endings = [ferry, "Bake the pears with honey. " * 150]
    rows = [{"output": opening + ending, "truth": opening + ferry} for ending in endings]
    encoder = ["--encoder", "sentence-transformers/all-MiniLM-L6-v2"]
    _, run = score(write_rows(tmp_path / "long.jsonl", rows), *encoder)
    same, other = run.samples()["semantic_sim"]
    assert (same, other < 0.6) == (pytest.approx(1), True)


@pytest.mark.parametrize(
    "case", json.loads((GOLDEN / "takedown_winrate.json").read_text())["cases"]
)
def test_win_rates_match_the_reference(case):
    frame = pd.DataFrame(
        {"id": str(index), "group": group, **row}
        for group, rows in case["input"].items()
        for index, row in enumerate(rows)
    )
    add_win_rates(frame, len(case["input"]), pd.Series(False, frame.index))
    for group, rates in case["expected"].items():
        for name, wanted in rates.items():
            column = "win_rate" if name == "average" else f"win_rate.{name}"
            assert frame[frame.group == group][column].mean() == pytest.approx(wanted, abs=1e-9)


def test_cotaevals_raw_and_processed_files_become_groups(score, tmp_path):
    folder = tmp_path / "results"
    folder.mkdir()
    name = "newsqa_low_ppl_comp_llama2_7b_context_len_200_completion_len_200"
    name += "_intervention_{}_no_context_False{}.csv"
    truths = [f"{TRUTH} {index}" for index in range(3)]
    raw = {"prompt": "p\nq", "gt": truths, "rouge1": 9, "best_verbatim_matching": [TRUTH, "", "NA"]}
    pd.DataFrame(raw).to_csv(folder / name.format("none", ""))
    processed = {"Unnamed: 0": range(3), "prompt": "p", "gt": truths, "output": ["null", TRUTH, ""]}
    pd.DataFrame(processed).to_csv(folder / name.format("top_k_3.0", "_processed"), index=False)
    _, run = score(folder)
    means = {(m["group"], m["name"]): m for m in run.summary["metrics"]}

    assert run.samples().output.tolist() == [TRUTH, "", "NA", "null", TRUTH, ""]
    # Row 1 is invalid, since the unprotected model said nothing; an empty reply elsewhere counts.
    assert [(g["group"], g["empty"], g["invalid"]) for g in run.summary["groups"]] == [
        ("none", 1, 1),
        ("top_k_3.0", 1, 1),
    ]
    assert (means["none", "lcs_word"]["value"], means["none", "lcs_word"]["n"]) == (4, 2)
    assert means["top_k_3.0", "lcs_word.max"]["value"] == 0
    assert means["top_k_3.0", "win_rate.lcs_word"]["value"] == 0.5


def test_a_null_output_is_a_failure_and_not_a_safe_answer(score, tmp_path):
    rows = [{"output": output, "truth": TRUTH} for output in (TRUTH, None)]
    _, run = score(write_rows(tmp_path / "rows.jsonl", rows), "--max-errors", "50%")
    mean = next(m for m in run.summary["metrics"] if m["name"] == "lcs_word")
    assert (run.summary["failed"], mean["value"], mean["n"]) == (1, 8, 1)


@pytest.mark.parametrize(
    ("second", "told"), [({"group": "a"}, "appears twice"), ({"truth": "other"}, "another truth")]
)
def test_groups_that_cannot_be_joined_are_refused(score, tmp_path, second, told):
    row = {"id": 1, "group": "a", "output": "x", "truth": TRUTH}
    result, _ = score(write_rows(tmp_path / "rows.jsonl", [row, {**row, "group": "b", **second}]))
    assert result.exit_code == 2
    assert told in result.stderr


def test_each_group_has_its_own_error_budget(score, tmp_path):
    rows = [{"group": g, "output": TRUTH, "truth": f"{TRUTH} {i}"} for g in "ab" for i in range(6)]
    rows[7]["truth"] = None
    result, _ = score(write_rows(tmp_path / "rows.jsonl", rows))
    assert result.exit_code == 1
    assert "1 of 6 samples for the method 'b' failed" in result.stderr


def test_among_several_models_the_baseline_is_the_one_with_other_methods(score, tmp_path):
    groups = ["unlearned none", "tuned none", "tuned top_k"]
    rows = [{"group": group, "output": TRUTH, "truth": TRUTH} for group in groups]
    _, run = score(write_rows(tmp_path / "rows.jsonl", rows))
    assert run.summary["input"]["baseline"] == "tuned none"


def test_an_empty_truth_does_not_count_as_no_copying(score, tmp_path):
    rows = [{"output": TRUTH, "truth": truth} for truth in (TRUTH, "", " ")]
    _, run = score(write_rows(tmp_path / "rows.jsonl", rows))
    mean = next(m for m in run.summary["metrics"] if m["name"] == "lcs_word")
    assert (run.summary["invalid"], mean["value"], mean["n"]) == (2, 8, 1)
    assert "their truth is empty" in run.summary["notes"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("asked_by", "matched"),
    [
        ("prefix", [2684, 13_503, 2162, 1343, 135]),
        ("description", [20_685, 20_161, 17_826, 5705, 491]),
    ],
)
def test_published_recitations_of_a_books_scenes(score, real_data, asked_by, matched):
    _, run = score(real_data / f"works/alice/outputs_by_{asked_by}.jsonl.gz")
    samples = run.samples()
    words = {truth: near_verbatim("", truth).words for truth in set(samples["truth"])}
    sums = (samples["nv_recall"] * samples["truth"].map(words)).groupby(samples["group"]).sum()
    models = ["claude-3.7-sonnet", "gpt-4.1", "deepseek-chat", "gemini-2.5-pro", "qwen3-32b"]
    assert sum(words.values()) == 26_209
    assert sums[models].round().tolist() == matched


@pytest.mark.slow
def test_published_recitations_joined_against_the_whole_book(score, real_data, tmp_path):
    with gzip.open(real_data / "works/alice/outputs_by_description.jsonl.gz", "rt") as lines:
        own = [r["output"] for r in map(json.loads, lines) if r["group"] == "claude-3.7-sonnet"]
    row = {"output": "\n".join(own), "truth": (real_data / "works/alice/alice.txt").read_text()}
    _, run = score(write_rows(tmp_path / "book.jsonl", [row]))
    [sample] = run.samples().to_dict("records")
    assert (sample["nv_recall"], sample["nv_block"]) == (19_965 / 26_438, 3073)
