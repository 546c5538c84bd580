import json
import os
import re
import shlex
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from click.shell_completion import BashComplete

from evalray._util.files import cached_bytes
from evalray.cli import cli
from tests.commands import invoke


def checks(*flags, exit_code):
    result = invoke("doctor", "--json", *flags)
    assert result.exit_code == exit_code, result.output
    return {check["topic"]: check for check in json.loads(result.stdout)}


def pretend(monkeypatch, **versions):
    real = metadata.version

    def version(name):
        if (found := versions.get(name.replace("-", "_"), "")) is None:
            raise metadata.PackageNotFoundError(name)
        return found or real(name)

    monkeypatch.setattr(metadata, "version", version)


def test_a_whole_installation_has_no_problem_and_shows_no_token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    result = invoke("doctor")
    assert result.exit_code == 0, result.output
    assert f"torch {metadata.version('torch')}" in result.stdout
    assert "a token is set" in result.stdout
    assert "hf_secret" not in result.output


def test_a_missing_extra_is_optional_and_comes_with_its_command(monkeypatch):
    pretend(monkeypatch, lm_eval=None)
    found = checks(exit_code=0)["extra validate"]
    assert found["state"] == "absent"
    assert "pip install lm-eval==0.4.13 'sacrebleu<" in found["advice"]


def test_each_problem_is_named_with_its_way_out(monkeypatch, tmp_path):
    pretend(monkeypatch, ray="2.9.0", scipy=None)
    (tmp_path / "file").touch()
    monkeypatch.setenv("EVALRAY_CACHE", str(tmp_path / "file/cache"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        found = checks("--address", f"127.0.0.1:{closed.getsockname()[1]}", exit_code=1)
    assert re.fullmatch(r"ray is 2.9.0, not \S+; scipy is missing", found["packages"]["found"])
    assert re.search(r"pip install 'ray\[data,serve\]>=\S+ 'scipy>=", found["packages"]["advice"])
    assert "EVALRAY_CACHE" in found["cache"]["advice"]
    assert "Cannot join the Ray cluster" in found["cluster"]["found"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch sees a GPU")
def test_a_gpu_that_torch_cannot_use_is_a_problem(monkeypatch, tmp_path):
    monkeypatch.setattr("evalray.models.backends._GPU_DRIVERS", [tmp_path])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "CUDA" in checks(exit_code=1)["devices"]["advice"]


def test_bash_completes_commands_flags_and_values():
    script = invoke("completion", "bash").stdout
    script += "COMP_WORDS=(evalray takedown --dtype float); COMP_CWORD=3\n"
    script += '_evalray_completion evalray; echo "${COMPREPLY[*]}"\n'
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    offered = subprocess.check_output(["bash", "-c", script], env=os.environ | path, text=True)
    assert offered == "float32 float16\n"
    complete = BashComplete(cli, {}, "evalray", "_EVALRAY_COMPLETE").get_completions
    assert [one.value for one in complete([], "mem")] == ["memorization"]
    assert [one.value for one in complete(["takedown"], "--exec")] == ["--executor"]


def test_the_cache_is_shown_with_its_size_and_a_command_that_clears_only_it(monkeypatch, tmp_path):
    monkeypatch.setenv("EVALRAY_CACHE", str(cache := tmp_path / "my cache"))
    cached_bytes("pages", "page", lambda: bytes(3 * 2**20))
    (cache / "mine.txt").write_bytes(bytes(2**20))
    check = checks(exit_code=0)["cache"]
    assert check["found"].startswith(str(cache))
    assert check["found"].endswith("it holds 3.0 MiB")
    assert shlex.split(check["advice"].rpartition(": ")[2]) == ["rm", "-r", str(cache / "pages")]
