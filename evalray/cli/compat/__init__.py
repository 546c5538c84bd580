"""The flags and config files of the tools that the suites replace, with a module for each tool."""

from evalray.cli.compat import cleanslate, cotaeval, kortukov, robtest
from evalray.cli.compat.base import Compat

__all__ = ["Compat", "compat_for"]

_BY_SUITE = {
    "takedown": cotaeval.COMPAT,
    "utility": cotaeval.COMPAT,
    "memorization": cleanslate.MEMORIZATION,
    "validate": cleanslate.VALIDATE,
    "conflicts": kortukov.COMPAT,
    "robustness": robtest.COMPAT,
}


def compat_for(suite: str) -> Compat | None:
    """What the suite's command accepts of another tool's, if anything."""
    return _BY_SUITE.get(suite)
