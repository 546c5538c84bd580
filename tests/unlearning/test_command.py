"""The command, its refusals and its folder."""

import json
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from evalray.cli.options import read_config
from evalray.errors import InputError
from evalray.execution.hardware import Hardware, Node
from evalray.unlearning import UnlearnSettings
from evalray.unlearning.job import Placement, place
from tests import tiny
from tests.commands import invoke, write_rows
from tests.unlearning.results import arguments, interrupt, train

HEAD, SMALL = Node("head", 0, 0), Node("small", 2, 0, count=3)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def refused(settings, **changes):
    result = invoke(*arguments(settings, **changes))
    assert result.exit_code == 2, result.output
    return result.stderr


def test_the_command_trains_once(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("EVALRAY_OUTPUT_ROOT", str(tmp_path / "root"))
    (tmp_path / "a.yaml").write_text("loss: grad_diff\nepochs: 9")
    command = [*arguments(settings, loss=None, output=None), "--config", tmp_path / "a.yaml"]
    first = invoke(*command)
    (out,) = tmp_path.glob("root/runs/unlearn-*")
    assert f"The model is in {out}" in first.stdout
    assert "step 6/6" in first.stderr
    before = contents(out)

    second = invoke(*command, "--json")
    assert "finished already" in second.stderr
    assert [step["step"] for step in json.loads(second.stdout)["log"]] == [1, 2, 3, 4, 5, 6]
    assert contents(out) == before


@pytest.mark.parametrize(
    ("theirs", "ours", "rate", "epochs"),
    [
        ("grad_ascent", "ga", 1.5e-6, 1),
        ("grad_diff", "gd", 3e-6, 1),
        ("KL", "kl", 2e-6, 1),
        ("idk", "po", 5e-5, 4),
    ],
)
def test_the_references_names_give_its_published_settings(theirs, ours, rate, epochs):
    values = {"model": "m", "forget": "f", "retain": "r", "loss": theirs}
    parsed = UnlearnSettings.parse(values).with_defaults()
    assert (parsed.loss, parsed.learning_rate, parsed.epochs) == (ours, rate, epochs)


def test_the_jobs_settings_are_valid():
    assert UnlearnSettings.parse(read_config(Path(__file__).parents[2] / "jobs/unlearn.yaml"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": "dpo"}, "--loss cannot be 'dpo'"),
        ({"retain": None}, "--loss gd needs --retain"),
        ({"forget": "./missing.csv"}, "missing.csv"),
        ({"forget": "s3://me:hunter2@bucket/a.csv"}, "--forget holds credentials"),
        ({"output": "s3://bucket/model"}, "absolute path of a folder"),
        ({"learning_rate": "nan"}, "--learning-rate cannot be"),
        ({"no_merge": True}, "--no-merge needs --lora-rank"),
        ({"shard": True}, "Add --workers"),
        ({"workers": 2, "executor": "inline"}, "one worker in this process"),
    ],
)
def test_bad_settings_are_refused_and_leave_nothing(settings, changes, message):
    said = refused(settings, **changes)
    assert message in said
    assert "hunter2" not in said
    assert not settings["output"].exists()


def test_empty_rows_are_counted_and_an_empty_file_is_refused(settings, tmp_path):
    blank = write_rows(tmp_path / "blank.jsonl", [{"text": " "}])
    assert "--retain" in refused(settings, retain=blank)
    some = write_rows(tmp_path / "some.jsonl", [{"text": "the old quay"}, {"text": ""}])
    said = invoke(*arguments(settings, forget=some, retain=some)).stderr
    assert "--forget: left out 1 empty row, from some.jsonl, line 2" in said
    assert "--retain shares 1 row with --forget" in said


def test_a_model_with_an_encoder_is_refused(settings, tmp_path):
    assert "decoder-only" in refused(settings, model=tiny.make_model(tmp_path / "t5", "t5"))


def test_another_model_is_replaced_only_when_asked(settings, tiny_model):
    out = Path(shutil.copytree(tiny_model, settings["output"]))
    (out / "notes.txt").write_text("mine")
    (out / "adapter_config.json").write_text("{}")
    before = contents(out)
    assert "holds another model" in refused(settings)
    assert contents(out) == before

    train(settings, overwrite=True)
    assert (out / "model.safetensors").read_bytes() != before[out / "model.safetensors"]
    assert (out / "notes.txt").read_text() == "mine"
    assert not (out / "adapter_config.json").exists()


def test_a_model_that_was_put_into_an_unfinished_training_is_kept(settings, tiny_model):
    interrupt(settings, after=1)
    shutil.copytree(tiny_model, settings["output"], dirs_exist_ok=True)
    assert "holds another model" in refused(settings)


def test_the_source_is_never_replaced(settings, tiny_model, tmp_path):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    settings["output"].symlink_to(source)
    before = contents(source)
    assert "starts from" in refused(settings, model=source, overwrite=True)
    assert contents(source) == before


def test_a_strangers_training_folder_is_left_alone(settings):
    (settings["output"] / "training/checkpoint-5").mkdir(parents=True)
    assert "is not from evalray" in refused(settings, overwrite=True)
    (settings["output"] / "training/manifest.json").write_text('{"owner": "me"}')
    assert "not evalray's" in refused(settings, overwrite=True)
    assert (settings["output"] / "training/checkpoint-5").exists()


def test_a_run_folder_is_left_alone(settings):
    (settings["output"] / "samples").mkdir(parents=True)
    (settings["output"] / "samples/shard-0000000.parquet").touch()
    assert "holds a run" in refused(settings, overwrite=True)


def test_another_training_is_refused_with_what_differs(settings, tmp_path):
    settings["forget"] = Path(shutil.copy(settings["forget"], tmp_path))
    interrupt(settings, after=3, save_every=2)
    before = contents(settings["output"])
    write_rows(settings["forget"], [{"text": "the grey ferry"}])
    said = refused(settings, learning_rate=0.002)
    assert "--learning-rate was 0.001, and is now 0.002" in said
    assert "--forget: the content" in said
    assert contents(settings["output"]) == before

    assert len(train(settings, overwrite=True).log) == 2


def test_two_trainings_cannot_share_a_folder(settings):
    with FileLock(settings["output"] / "training/.lock"):
        assert "Another run is writing" in refused(settings)


@pytest.mark.parametrize(
    ("hardware", "changes", "expected"),
    [
        (Hardware.of_machine(8, 0), {}, Placement(1, "cpu", 8)),
        (Hardware.of_machine(1, 0), {"workers": 2}, Placement(2, "cpu", 1)),
        (Hardware.of_machine(8, 4), {}, Placement(4, "cuda", 2)),
        (Hardware.of_machine(8, 4), {"executor": "inline"}, Placement(1, "cuda", 8)),
        (
            Hardware([Node("n0", 0, 0), Node("n1", 3, 0), Node("n2", 3, 0)]),
            {"workers": 3},
            Placement(3, "cpu", 1),
        ),
        (
            Hardware([Node("n0", 0, 0)], [Node("gpu", 0, 8)]),
            {"workers": 8},
            Placement(8, "cuda", 1),
        ),
        (Hardware([HEAD], [SMALL]), {"workers": 2}, Placement(2, "cpu", 2)),
        (Hardware([HEAD], [SMALL]), {"workers": 7}, "only 6"),
        (Hardware([HEAD], node_types_unknown=True), {"device": "cuda"}, Placement(1, "cuda", 1)),
        (Hardware.of_machine(8, 2), {"workers": 3}, "needs a GPU each"),
        (Hardware([Node("n0", 0, 0), Node("n1", 2, 0)]), {"workers": 3}, "needs a CPU each"),
        (Hardware.of_machine(8, 0), {"device": "cuda"}, "no GPU"),
    ],
)
def test_workers_are_placed_where_they_fit(settings, hardware, changes, expected):
    parsed = UnlearnSettings.parse(settings | {"device": "auto"} | changes)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            place(parsed, hardware)
    else:
        assert place(parsed, hardware) == expected


def test_an_empty_device_variable_counts_as_unset(monkeypatch):
    monkeypatch.setenv("EVALRAY_DEVICE", "")
    assert UnlearnSettings.parse({"model": "m", "forget": "f", "loss": "ga"}).device == "auto"
