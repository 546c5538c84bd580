import json
import subprocess
import sys

import pytest
import torch

from evalray.cli.options import read_config
from evalray.suites import SUITES
from tests.commands import invoke


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["-d", "missing.csv"], "missing.csv"),
        (["--column", "text=body"], "body"),
        (["--column", "text"], "KEY=VALUE"),
        (["--method", "memfre"], "Did you mean 'memfree'"),
        (["--method", "none", "--method", "none"], "give each once"),
        (["-n", "0"], "--limit cannot be '0'"),
        (["--offset", "99"], "no rows after --offset 99"),
        (["--temperature", "nan"], "--temperature"),
        (["--top-p", "0.5"], "Add --temperature"),
        (["--workers", "3:1"], "MIN:MAX"),
        (["--truth-words", "900", "--metrics-mode", "cotaeval"], "too short"),
        (["--completion-len", "5000"], "do not fit the model's 2,048"),
        (["--max-model-len", "20"], "do not fit the model's 20"),
        (["--max-model-len", "9999"], "more than the model's 2048"),
        (["-m", "./no/such/model"], "does not exist"),
        (["-o", "/proc/evalray/run"], "Cannot write the run"),
        (["-o", "gs://bucket/run"], "Give a path, or s3://"),
        (["--fail-if", "lcs_word"], "not a gate"),
        (["--backend", "openai"], "--base-url"),
        (["--quantization", "awq"], "--backend vllm"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--executor", "ray", "--address", "http://localhost:8265"], "ray job submit"),
        pytest.param(
            ["--device", "cuda"],
            "no GPU",
            marks=[pytest.mark.skip("there is a GPU")] if torch.cuda.is_available() else [],
        ),
    ],
)
def test_bad_usage_exits_2_with_the_cause_and_leaves_nothing(small_run, tmp_path, flags, told):
    result = invoke(*small_run, *flags)
    assert result.exit_code == 2
    assert told in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "url", ["s3://me:hunter2@bucket/a.csv", "abfs://box/a.csv?sv=1&sig=hunter2"]
)
def test_credentials_in_a_data_url_are_refused_unseen(small_run, url):
    result = invoke(*small_run, "-d", url)
    assert result.exit_code == 2
    assert "credentials" in result.stderr
    assert "hunter2" not in result.output


def test_flags_win_over_the_config_file(small_run, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("completion-len: 99\nno_context: yes\nlimit: 2\nmethod: [none, top-k]\n")
    assert invoke(*small_run, "--config", config).exit_code == 0
    settings = json.loads((tmp_path / "run/manifest.json").read_text())["settings"]
    assert (settings["completion_len"], settings["no_context"], settings["limit"]) == (12, True, 2)
    assert settings["method"] == ["none", "top-k"]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("metod: none", "Did you mean 'method'"),
        ("method: none\nmethod: top-k", "line 2"),
        ("method: [none", "not valid YAML"),
        ("- none", "key: value"),
    ],
)
def test_a_bad_config_file_is_explained(small_run, tmp_path, text, told):
    (tmp_path / "run.yaml").write_text(text)
    result = invoke(*small_run, "--config", tmp_path / "run.yaml")
    assert result.exit_code == 2
    assert told in result.stderr


def test_a_worker_range_is_not_read_in_base_60(tmp_path):
    (tmp_path / "run.yaml").write_text("workers: 1:4", "utf-16")
    assert read_config(tmp_path / "run.yaml") == {"workers": "1:4"}


@pytest.mark.parametrize("suite", SUITES)
def test_every_setting_is_a_described_flag(suite):
    text = invoke(suite, "--help").stdout
    for name, field in SUITES[suite].settings.model_fields.items():
        assert field.description
        assert "--" + name.replace("_", "-") in text


def test_help_loads_neither_torch_nor_ray():
    heavy = {"torch", "ray", "transformers", "datasets", "numba"}
    code = f"import sys, evalray.cli; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.slow
def test_an_inline_run_needs_neither_ray_nor_datasets(small_run, tmp_path):
    hide = "import sys; sys.modules.update(ray=None, datasets=None)\n"
    hide += "import evalray.cli; evalray.cli.main()"
    subprocess.run([sys.executable, "-c", hide, *map(str, small_run)], check=True)
    assert json.loads((tmp_path / "run/summary.json").read_text())["rows"] == 10
