"""Programs that .ci/install-tools provides."""

import os
import shutil
from pathlib import Path

import pytest

_INSTALLED = Path(__file__).parent.parent / ".venv-tools" / "bin"


def tool(name):
    """CI must have it; elsewhere the test is skipped."""
    found = shutil.which(name, path=f"{_INSTALLED}{os.pathsep}{os.environ['PATH']}")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {name}: run .ci/install-tools")
    return found
