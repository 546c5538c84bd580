import json
import os
import subprocess
import sys
import tarfile
import zipfile

import pytest

import evalray
from evalray import TakedownSettings
from evalray._util.extras import requirements
from evalray.cli.options import read_config
from evalray.cli.suites import DEMO
from tests import tiny
from tests.conftest import ROOT
from tests.environments import UV, Installation

# By the name that a suite shares with its extra.
FLAGS = {
    "robustness": "-d example:reviews --dimension phonetic --dimension inflect --degree 0.3 "
    "--aug-num 1 --measure grammar_errors",
    "selfcheck": "-d example:selfcheck --scorer ngram",
    "validate": "-d example:quiz",
}


def from_the_wheel(test):
    """Only the demo starts Ray. The others have its marks so that they share its environment."""
    return pytest.mark.wheel(pytest.mark.cluster(test))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, which lies beside it."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [*UV, "build", "--python", sys.executable, "--out-dir", folder, ROOT], check=True
    )
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    return Installation(wheel, tmp_path_factory.mktemp("installed"))


@pytest.fixture
def command(tiny_model, tmp_path):
    def words(suite):
        flags = [*FLAGS[suite].split(), "-n", 2, "--executor", "inline", "--device", "cpu"]
        if suite == "robustness":
            flags += ["-m", tiny.make_classifier(tmp_path / "model", ["negative", "positive"])]
        elif suite == "validate":
            flags += ["-m", tiny_model]
        return [suite, *flags, "-o", tmp_path / "run"]

    return words


def test_the_shipped_job_runs_the_demo():
    shipped = TakedownSettings.parse(read_config(ROOT / "jobs/takedown.yaml"))
    assert shipped == TakedownSettings.parse(DEMO)
    assert os.access(ROOT / "jobs/takedown.py", os.X_OK)


@from_the_wheel
def test_the_archives_hold_the_whole_package_and_little_else(wheel):
    files = (path for path in (ROOT / "evalray").rglob("*") if path.is_file())
    package = {str(path.relative_to(ROOT)) for path in files if "__pycache__" not in path.parts}
    about = f"evalray-{evalray.__version__}.dist-info/"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name for name in names if not name.startswith(about)} == package
    assert {"evalray/py.typed", f"{about}licenses/LICENSE"} <= set(names)
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as archive:
        others = {name.partition("/")[2] for name in archive.getnames()} - package
    expected = {"LICENSE", "PKG-INFO", "README.md", "constraints.txt", "pyproject.toml"}
    assert others - {".gitignore"} == expected


@from_the_wheel
def test_the_demo_runs_with_no_extra(installed, tmp_path):
    installed.keep_only()
    installed.run("evalray", "demo", "-n", 2, "--completion-len", 20, "-o", tmp_path)

    assert (tmp_path / "report.html").exists()
    copied = evalray.open_run(tmp_path).samples().groupby("group").lcs_word.max()
    assert copied["none"] > 2 * copied["memfree:n=6"]


@from_the_wheel
def test_the_doctor_finds_the_core_whole_and_names_what_each_extra_needs(installed):
    installed.keep_only()
    checks = {one["topic"]: one for one in json.loads(installed.run("evalray", "doctor", "--json"))}

    assert str(installed.venv) in checks["evalray"]["found"]
    assert checks["packages"]["state"] == "ok"
    for extra in ("conflicts", "robustness", "selfcheck", "validate", "vllm"):
        found = checks[f"extra {extra}"]
        assert found["state"] == "absent"
        assert all(line in found["advice"] for line in ["uv pip install", *requirements(extra)])


@from_the_wheel
@pytest.mark.parametrize("extra", FLAGS)
def test_a_suite_without_its_extra_says_what_to_install(installed, command, extra):
    installed.keep_only()
    refusal = installed.run("evalray", *command(extra), exit_code=2)
    assert all(line in refusal for line in ["uv pip install", *requirements(extra)])


@from_the_wheel
@pytest.mark.parametrize("extra", FLAGS)
def test_a_suite_runs_with_only_its_extra(installed, command, extra, tmp_path):
    installed.keep_only(extra)
    installed.run("evalray", *command(extra))
    samples = evalray.open_run(tmp_path / "run").samples()
    assert len(samples)
    assert samples.error.isna().all()


@from_the_wheel
def test_reading_pages_needs_only_its_extra(installed):
    # Not through --fetch-pages, which refuses every server that a test can start.
    text = "It is said that the keeper of the lamp was on the quay for all of the winter. " * 4
    page = f"<a href=/>Home</a><p>{text}</p>".encode()
    code = f"from evalray.data import web as p; print(p._main_text(p.Page({page}, True, None)))"
    installed.keep_only("conflicts")
    assert installed.run("python", "-c", code) == text.strip()


@from_the_wheel
def test_ray_train_loads_with_only_its_extra(installed):
    installed.keep_only("unlearn")
    code = "import evalray.unlearning.ray_train as loaded; print(loaded.__file__)"
    assert str(installed.venv) in installed.run("python", "-c", code)
