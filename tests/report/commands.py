"""A command that must end with a given exit code, on a screen of a fixed width."""

import pytest

from tests.commands import invoke


def evalray(*arguments, code=0):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "80")
        result = invoke(*arguments)
    assert result.exit_code == code, result.output
    return result
