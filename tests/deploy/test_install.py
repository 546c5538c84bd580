"""The Dockerfile's steps, in a new environment. Those that need root and Debian are left out."""

import ast
import os
import re
import shutil
import subprocess
import sys

import pytest

import evalray
from tests.deploy import files
from tests.environments import borrow_torch

pytestmark = pytest.mark.wheel


class Build:
    def __init__(self, folder):
        self.work, self.venv = folder / "work", folder / "venv"
        self.work.mkdir()
        subprocess.run([sys.executable, "-m", "venv", self.venv], check=True)

    def run(self, line, **variables):
        path = f"{self.venv}/bin:{os.environ['PATH']}"
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        environment = os.environ | {"PATH": path, "PYTHONPATH": ""} | variables
        done = subprocess.run(line, shell=True, cwd=self.work, env=environment, **options)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def copy(self, line):
        *names, destination = line.split()
        (self.work / destination).mkdir(exist_ok=True)
        for source in (files.ROOT / name for name in names):
            if source.is_dir():
                shutil.copytree(source, self.work / destination, dirs_exist_ok=True)
            else:
                shutil.copy(source, self.work / destination)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    build = Build(tmp_path_factory.mktemp("image"))
    borrow_torch(build.venv)
    for word, rest in files.dockerfile():
        if word == "COPY":
            build.copy(rest)
        elif word == "RUN" and "install.sh system" not in rest:
            build.run(rest, VARIANT="cpu")
    return build


def versions(listing):
    return dict(re.findall(r"^(?: \+ )?([\w.-]+)==([^+\s]+)", listing, re.MULTILINE))


def test_the_cpu_steps_install_only_pinned_versions(build):
    installed = versions(build.run("uv pip list --format freeze --python python"))
    assert installed.pop("evalray") == evalray.__version__
    loose = {name for name, _ in installed.items() - files.pins("cpu").items()}
    # torch's own CUDA libraries, where the borrowed build has them.
    loose = {name for name in loose if not name.startswith(("nvidia", "cuda", "triton"))}
    assert loose == {"pip", "uv"}

    assert evalray.__version__ in build.run("cd / && evalray --version")


def test_the_cpu_image_has_every_package_that_evalray_imports(build):
    names = set()
    for path in (files.ROOT / "evalray").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names.add(node.module)
    packages = " ".join({name.partition(".")[0] for name in names})
    code = (
        "import sys, importlib.util as u; print(*(n for n in sys.argv[1:] if not u.find_spec(n)))"
    )
    # HowNet and MLflow are used only where a user has installed them.
    missing = build.run(f"cd / && python -c '{code}' {packages}").split()
    assert sorted(missing) == ["OpenHowNet", "mlflow", "vllm"]


def test_the_cuda_set_resolves_to_exactly_its_pins(build):
    plan = build.run("docker/install.sh packages cuda --dry-run --reinstall")
    assert versions(plan) == files.pins("cuda")
