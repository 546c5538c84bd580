"""Programs and models that .ci/install-tools provides. CI must have them; elsewhere tests skip."""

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


def _do_without(name):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {name}: run .ci/install-tools")
