"""New virtual environments, outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

from tests.conftest import ROOT

UV = [sys.executable, "-m", "uv", "--quiet"]


def borrow_torch(venv):
    """Its CPU build comes from PyTorch's own index, which not every network reaches."""
    torch, (packages,) = distribution("torch"), venv.glob("lib/*/site-packages")
    for name in {file.parts[0] for file in torch.files} - {".."}:
        # Through a symbolic link, an installer that replaced this torch would delete ours.
        shutil.copytree(torch.locate_file(name), packages / name, copy_function=_link_or_copy)


def _borrow_bytecode(venv):
    """Compiling takes minutes, and Ray's start can time out on it. Python ignores stale files."""
    ours, (packages,) = Path(sysconfig.get_path("purelib")), venv.glob("lib/*/site-packages")
    for folder, inside, _ in os.walk(packages):
        compiled = ours / Path(folder).relative_to(packages) / "__pycache__"
        if "__pycache__" not in inside and compiled.is_dir():
            shutil.copytree(compiled, Path(folder, "__pycache__"), copy_function=_link_or_copy)


def borrow_kernels(package):
    """Gives a copy of evalray what numba has compiled so far, which takes half a minute."""
    for kernel in (ROOT / "evalray").rglob("*.nb[ci]"):
        copy = package / kernel.relative_to(ROOT / "evalray")
        copy.parent.mkdir(exist_ok=True)
        shutil.copy(kernel, copy)


def _link_or_copy(source, destination):
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


class Installation:
    """A wheel, and nothing but what it declares, in the versions that CI tests."""

    def __init__(self, wheel, folder):
        self._wheel, self._folder, self.venv = wheel, folder, folder / "venv"
        subprocess.run([*UV, "venv", "--python", sys.executable, self.venv], check=True)
        self._target = None
        borrow_torch(self.venv)

    def keep_only(self, extra=None):
        """One environment serves every extra in turn: whatever else it holds is removed."""
        target = f"{self._wheel}[{extra}]" if extra else self._wheel
        if target == self._target:
            return
        options = ["--python", self.venv, "--exact", "--constraint", ROOT / "constraints.txt"]
        subprocess.run([*UV, "pip", "install", *options, target], check=True)
        _borrow_bytecode(self.venv)
        borrow_kernels(*self.venv.glob("lib/*/site-packages/evalray"))
        self._target = target

    def run(self, program, *arguments, exit_code=0):
        """What it prints, with single blanks between the words."""
        done = subprocess.run(
            [self.venv / "bin" / program, *map(str, arguments)],
            cwd=self._folder,
            env=os.environ | {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == exit_code, done.stdout
        return " ".join(done.stdout.split())
