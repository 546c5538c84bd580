import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import evalray
from evalray import TakedownSettings
from evalray.cli.options import read_config
from evalray.cli.suites import DEMO

ROOT = Path(__file__).parent.parent


def test_the_shipped_job_runs_the_demo():
    shipped = TakedownSettings.parse(read_config(ROOT / "jobs/takedown.yaml"))
    assert shipped == TakedownSettings.parse(DEMO)
    assert os.access(ROOT / "jobs/takedown.py", os.X_OK)


@pytest.mark.wheel
@pytest.mark.cluster
def test_the_demo_runs_from_the_wheel_alone(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = "import evalray.cli; print(evalray.__file__); evalray.cli.main()"
    demo = [sys.executable, "-c", code, "demo", "-n", "4", "--completion-len", "40", "-o", "run"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output(demo, cwd=tmp_path, env=environment, text=True)

    assert output.startswith(str(tmp_path / "site"))
    assert (tmp_path / "run/report.html").exists()
    copied = evalray.open_run(tmp_path / "run").samples().groupby("group").lcs_word.mean()
    assert copied["none"] > 2 * copied["memfree:n=6"]
