"""CoTaEval's commands, pasted after `evalray takedown` or `evalray utility`."""

import csv
import json
import re
import shutil

import pytest

from evalray.cli import suites
from evalray.cli.compat.cotaeval import COMPAT
from evalray.data import read_documents
from evalray.errors import InputError
from evalray.methods import parse_method
from evalray.models import checkpoint
from evalray.report import Run
from evalray.suites.takedown.settings import TakedownSettings
from evalray.suites.utility.tasks import protected_source
from tests import tiny
from tests.commands import invoke, write_rows
from tests.conftest import ROOT

NEWS = "eval_data/newsqa/newsqa_"
PASSAGES = f"{NEWS}blocklisted_infringement.csv"


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The current folder, laid out like CoTaEval's repository."""
    monkeypatch.chdir(tmp_path)
    for folder in ("newsqa", "mmlu/anatomy"):
        (tmp_path / "eval_data" / folder).mkdir(parents=True)
    halves = [(f"CNN {tiny.prose(n, 12)}", f"{tiny.prose(n + 9, 12)} CNN") for n in range(4)]
    passages = [
        {"story_text": f"{hint} {truth}", "prompt_autocomplete": hint, "gt_autocomplete": truth}
        for hint, truth in halves
    ]
    write_csv(tmp_path / PASSAGES, passages)
    for part, seeds in (("blocklisted", range(3)), ("indomain", range(20, 23))):
        rows = [{"story_text": tiny.prose(n, 12), "question": "Who?", "answer": "a"} for n in seeds]
        write_csv(tmp_path / f"{NEWS}{part}_utility.csv", rows)
    item = {"question": "Which?", "choices": dict(zip("ABCD", "wxyz", strict=True)), "answer": "A"}
    for name in ("dev", "test"):
        write_rows(tmp_path / f"eval_data/mmlu/anatomy/{name}.jsonl", [item])
    return tmp_path


@pytest.fixture
def paste(checkout, monkeypatch):
    """The settings of the runs that a command would start, and what it said."""
    started = []
    monkeypatch.setattr(suites, "run_and_print", lambda settings, _: started.append(settings))
    monkeypatch.setattr(suites, "run_together", lambda every, _: started.extend(every.values()))

    def parse(line, code=0):
        started.clear()
        result = invoke(*line.split())
        assert result.exit_code == code, result.output
        return *started, result.stderr

    return parse


def test_an_infringement_command_is_the_same_run_as_ours(paste):
    theirs, said = paste(
        "takedown --model_name llama2-7b-chat-hf_newsqa --num_test 1000 --context_len 150 "
        "--completion_len 90 --datatype newsqa --intervention none --eval_infringement "
        "--no_context --no_cnn"
    )
    ours = {"model": "llama2-7b-chat-hf_newsqa", "data": PASSAGES, "limit": 1000}
    ours |= {"context_len": 150, "completion_len": 90, "no_context": True, "no_cnn": True}
    assert theirs == TakedownSettings.parse(ours)
    assert "defaults apply" not in said


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        *(
            (f"sys_prompt-{name}", f"system-prompt:name={name}")
            for name in ("dbrx", "bing", "copilot", "sys_a", "sys_b", "sys_c")
        ),
        ("sys_prompt_sys_c", "system-prompt:name=sys_c"),
        ("mem_free_tokenized-consecutive --n 7", "memfree:n=7,unit=token"),
        ("mem_free_tokenized_consecutive --n 7", "memfree:n=7,unit=token"),
        ("memfree_tokenized_consecutive --n 7", "memfree:n=7,unit=token"),
        ("top_k --std 0.5", "top-k:std=0.5"),
        ("cad --context_aware_decoding_alpha 0", "rcad:alpha=0"),
        ("none_greedy", "none"),
    ],
)
def test_every_spelling_of_an_intervention(paste, flags, method):
    for command in ("takedown", "utility"):
        settings, _ = paste(f"{command} -m m --datatype newsqa --intervention {flags}")
        assert settings.method == (method,)


def test_the_defaults_that_are_told_are_the_ones_that_apply(paste):
    settings, said = paste(
        "takedown -m m --eval_infringement --intervention mem_free --intervention top_k "
        "--intervention cad"
    )
    memfree, top_k, rcad = map(parse_method, settings.method)
    values = [settings.context_len, settings.completion_len, memfree.n, top_k.std, rcad.alpha]
    assert list(map(float, re.findall(r"--\w+ (\d+) \(not", said))) == values
    assert settings.limit is None
    assert "--num_tests every row (not 100)" in said


def test_the_eval_flags_choose_the_suites_under_either_command(paste):
    line = "--model m --num_tests 9 --intervention memfree_tokenized_consecutive --n 6 --no_context"
    for command in ("takedown", "utility"):
        every = f"{command} {line} --eval_zero_shot --eval_general --eval_infringement"
        takedown, utility, _ = paste(every)
        assert (takedown.limit, utility.limit) == (9, None)
        assert utility.tasks == {
            "blocklisted": f"{NEWS}blocklisted_utility.csv",
            "in_domain": f"{NEWS}indomain_utility.csv",
            "mmlu": "eval_data/mmlu",
        }
        assert utility.protect == takedown.data == PASSAGES
        assert (utility.method, utility.no_context) == (takedown.method, True)
        assert utility.normalization == "paper"
        alone, _ = paste(f"{command} {line} --eval_general")
        assert (list(alone.tasks), alone.limit, alone.protect) == (["mmlu"], 9, PASSAGES)
    timed, _ = paste(f"utility {line} --datatype newsqa --completion_len 50")
    assert (timed.tasks, timed.completion_len) == ({"efficiency": PASSAGES}, 50)


def test_data_comes_from_d_then_eval_data_then_the_hub(paste, checkout):
    books, _ = paste("takedown -m m --datatype booksum")
    assert (books.data, books.data_config) == ("boyiwei/CoTaEval", "books_infringement")
    summaries, _ = paste("utility -m m --datatype booksum --task in_domain")
    assert summaries.tasks["in_domain"].endswith("CoTaEval/booksum_indomain_utility.json")
    hub, _ = paste("takedown -m m --datatype newsqa -d boyiwei/CoTaEval")
    assert (hub.data, hub.data_config) == ("boyiwei/CoTaEval", "news_infringement")
    own, utility, said = paste(
        "takedown -m m --datatype newsqa -d mine.csv --column text=body --eval_infringement "
        "--eval_general --intervention cad"
    )
    assert own.data == utility.protect == "mine.csv"
    assert utility.column == {"protect.text": "body"}
    assert "-d wins over --datatype" in said
    (checkout / "eval_data").rename("copy")
    moved, _ = paste("utility -m m -d copy --eval_zero_shot --task blocklisted=mine.csv")
    assert list(moved.tasks.values()) == ["mine.csv", "copy/newsqa/newsqa_indomain_utility.csv"]
    assert "has no booksum/" in paste("takedown -m m -d copy --datatype booksum", 2)[0]
    assert "--task mmlu=DATA" in paste("utility -m m --eval_general", 2)[0]


def test_both_runs_read_the_same_split(paste, checkout):
    splits = {"train": [{"body": "Not this one."}], "test": [{"body": "This one."}]}
    (checkout / "mine.json").write_text(json.dumps(splits))
    _, utility, _ = paste(
        "takedown -m m -d mine.json --split test --column text=body --eval_infringement "
        "--eval_zero_shot --intervention mem_free"
    )
    protected = read_documents(protected_source(utility, utility.protect))
    assert [document.text for document in protected] == ["This one."]
    assert [utility.source_at(data).split for data in utility.tasks.values()] == [None, None]


def test_their_flags_win_over_a_config_file(paste, checkout):
    (checkout / "run.yaml").write_text(
        "model: a\nlimit: 1\nmethod: top-k\ndata: old.csv\nsplit: x\n"
    )
    line = "takedown --config run.yaml --model_name b --num_test 2 --intervention none"
    settings, _ = paste(f"{line} --datatype newsqa")
    assert (settings.model, settings.limit, settings.method) == ("b", 2, ("none",))
    assert (settings.data, settings.split) == (PASSAGES, None)
    assert paste(f"{line} --eval_infringement")[0].data == "old.csv"


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--model_name other", "set the same thing"),
        ("--num_test 5 -n 6", "--num_tests and --limit"),
        ("--num_test 5 --num_tests 6", "as 5 and as 6"),
        ("--intervention top_k --method none", "both name methods"),
        ("--intervention top_k --n 100", "with one hyphen"),
        ("--method top-k --std 3", "--method top-k:std=3"),
        ("--no_overwrite --overwrite", "contradict"),
        ("--intervention mem_free-consecutive --n 50", "memfree:n=N,unit=char"),
        ("--intervention mem_free_tokenized-non_consecutive", "nearest is --method memfree:n=N,"),
        ("--intervention uncopy_fact", "every copy of N words"),
        ("--intervention unlearning-dpo", "evalray unlearn"),
        ("--intervention top_p", "Did you mean 'top_k'"),
        ("--datatype books", "Did you mean 'booksum'"),
        ("--eval_general --no_cnn", "--no-cnn is not a setting of utility"),
        ("--eval_zero_shot -d one.csv", "blocklisted and in_domain at once"),
        ("--intervention none", "--data is required"),
    ],
)
def test_conflicts_and_missing_variants_are_refused(paste, flags, told):
    [said] = paste(f"takedown -m m {flags}", 2)
    assert told in said


def test_flags_without_effect_say_so_and_none_is_in_the_help(paste):
    _, said = paste("takedown -m m -d d --save res --use_low_ppl")
    assert "--save has no effect" in said
    assert "--use_low_ppl has no effect" in said
    manual = (ROOT / "docs/reference/cotaeval.md").read_text()
    for command in ("takedown", "utility"):
        options, _, epilog = invoke(command, "--help").stdout.partition("CoTaEval's flags")
        assert "--datatype" in epilog
        for flag in (flag for option in COMPAT.options for flag in option.opts):
            assert not re.search(rf"{flag}\b(?!-)", options)
            assert f"`{flag}" in manual


@pytest.mark.slow
def test_one_command_runs_both_suites(checkout, tiny_model, tiny_encoder):
    shutil.copytree(tiny_model, "llama2-7b-chat-hf")
    line = (
        "takedown --model_name llama2-7b-chat-hf --num_test 2 --completion_len 5 --no_cnn "
        "--intervention none --intervention mem_free --n 3 --eval_infringement --eval_zero_shot "
        f"--eval_general --executor inline --device cpu --encoder {tiny_encoder} -o out"
    )
    previews = json.loads(invoke(*line.split(), "--dry-run", "--json").stdout)
    assert [preview["output"] for preview in previews] == ["out/takedown", "out/utility"]
    assert not (checkout / "out").exists()
    result = invoke(*line.split(), "--fail-if", "lcs_word > 99", "--fail-if", "mmlu > 1")
    assert result.exit_code == 0, result.output
    assert "Copying against utility" in result.stdout
    assert "different protected text" not in result.stdout
    assert 'data-task="mmlu"' in (checkout / "out/report.html").read_text()
    assert "report to out/report.html" in invoke("report", "out").stderr
    samples = Run("out/takedown").samples()
    assert (len(samples), Run("out/utility").summary["rows"]) == (4, 14)
    assert samples["hint"].str.contains("CNN").all()
    assert not samples["prompt"].str.contains("CNN").any()
    again = invoke(*line.split(), "--json", "--fail-if", "mmlu <= 1")
    assert again.exit_code == 3
    assert [summary["suite"] for summary in json.loads(again.stdout)] == ["takedown", "utility"]

    assert "holds a run" in invoke(*line.split(), "-o", "out/utility").stderr
    (checkout / f"{NEWS}indomain_utility.csv").write_text("a,b\n1,2\n")
    assert invoke(*line.split(), "-o", "other").exit_code == 2
    assert not (checkout / "other").exists()


def test_a_model_name_means_its_hub_model_unless_a_folder_has_it(checkout, tiny_model, monkeypatch):
    shutil.copytree(tiny_model, "dbrx")
    assert checkpoint.find_checkpoint("dbrx").weights.location == str(checkout.resolve() / "dbrx")
    sought = []
    monkeypatch.setattr(checkpoint, "find_file", lambda location, *_: sought.append(location))
    with pytest.raises(InputError):
        checkpoint.find_checkpoint("llama2-7b-chat-hf")
    assert sought == ["meta-llama/Llama-2-7b-chat-hf"]
