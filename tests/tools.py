"""Programs and models that the scripts in .ci provide. CI must have them; elsewhere tests skip."""

import os
import shutil
from pathlib import Path

import pytest

_INSTALLED = Path(__file__).parent.parent / ".venv-tools"


def tool(name):
    path = f"{_INSTALLED / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return shutil.which(name, path=path) or _do_without(name)


def spacy_pipeline():
    """The folder of en_core_web_sm."""
    found = next(_INSTALLED.glob("parser/en_core_web_sm/*/config.cfg"), None)
    return str(found.parent) if found else _do_without("en_core_web_sm")


def clients_python():
    """A Python that has LangChain, LiteLLM and Inspect."""
    python = _INSTALLED.with_name(".venv-clients") / "bin" / "python"
    return str(python) if python.exists() else _do_without("clients", "install-clients")


def _do_without(name, script="install-tools"):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {name}: run .ci/{script}")
