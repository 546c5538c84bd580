"""Audit what a language model does with text."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalray import metrics
    from evalray.api import open_run, preview, run
    from evalray.auditing import audit, open_audit
    from evalray.report import Run
    from evalray.report.audit import Audit
    from evalray.suites.takedown.settings import ScoreSettings, TakedownSettings
    from evalray.suites.utility.settings import UtilitySettings
    from evalray.unlearning import UnlearnSettings, unlearn

__version__ = "0.1.0"
__all__ = [
    "Audit",
    "Run",
    "ScoreSettings",
    "TakedownSettings",
    "UnlearnSettings",
    "UtilitySettings",
    "audit",
    "metrics",
    "open_audit",
    "open_run",
    "preview",
    "run",
    "unlearn",
]

# Loaded on first use, so that `import evalray` costs nothing.
_HOMES = {
    "Audit": "evalray.report.audit",
    "Run": "evalray.report",
    "ScoreSettings": "evalray.suites.takedown.settings",
    "TakedownSettings": "evalray.suites.takedown.settings",
    "UnlearnSettings": "evalray.unlearning",
    "UtilitySettings": "evalray.suites.utility.settings",
    "audit": "evalray.auditing",
    "open_audit": "evalray.auditing",
    "open_run": "evalray.api",
    "preview": "evalray.api",
    "run": "evalray.api",
    "unlearn": "evalray.unlearning",
}


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return import_module("evalray.metrics")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'evalray' has no attribute '{name}'")
