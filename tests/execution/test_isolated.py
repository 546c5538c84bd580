"""Ray in a network namespace of its own, which has loopback and no route out."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.commands import EVALRAY, write_corpus

pytestmark = pytest.mark.cluster
ROOT = Path(__file__).parents[2]


def isolated(script, **options):
    """Every process that the script starts ends with it."""
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    command = [*unshare, "bash", "-ec", f"ip link set lo up\n{script}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_local_run_contacts_nothing_but_loopback(small_run, tmp_path):
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,sendto",
        "-o",
        tmp_path / "trace",
    ]
    isolated(shlex.join(map(str, [*trace, *EVALRAY, *small_run, "--executor", "ray"])))
    found = re.findall(r'inet_addr\("(.*?)"|AF_INET6, "(.*?)"', (tmp_path / "trace").read_text())
    addresses = {(four or six).removeprefix("::ffff:") for four, six in found}
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::1"}


def test_the_job_script_runs_its_yaml_under_ray_job_submit(tmp_path, tiny_model, tiny_encoder):
    project, home = tmp_path / "project", tmp_path / "home"
    for name in ("evalray", "jobs"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    write_corpus(project / "corpus.jsonl", 4, words=400)
    settings = {"model": tiny_model, "encoder": tiny_encoder, "data": "corpus.jsonl"}
    settings |= {"method": ["none", "memfree:n=3"], "completion-len": 8, "output": "runs/job"}
    (project / "jobs/takedown.yaml").write_text(json.dumps(settings))
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")

    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        environment = os.environ | {
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        script = """
            ray get-auth-token --generate >/dev/null
            ray start --head --num-cpus 2 --object-store-memory 200000000
            for try in $(seq 60); do ray job list >/dev/null 2>&1 && break; sleep 1; done
            ray job submit --working-dir . -- jobs/takedown.py
        """
        log = isolated(script, cwd=project, env=environment)

    assert "memfree:n=3" in log
    assert json.loads((home / "evalray/runs/job/summary.json").read_text())["rows"] == 8
