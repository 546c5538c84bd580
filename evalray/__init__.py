"""Audit what a language model does with text."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalray import metrics
    from evalray.api import open_run, preview, run
    from evalray.auditing import audit, open_audit
    from evalray.methods import Message
    from evalray.report import Run
    from evalray.report.audit import Audit
    from evalray.suites.analysis import Metric
    from evalray.suites.conflicts.settings import ConflictsSettings
    from evalray.suites.memorization.settings import MemorizationSettings
    from evalray.suites.probe.settings import ProbeSettings
    from evalray.suites.robustness.settings import RobustnessSettings
    from evalray.suites.selfcheck.settings import SelfcheckSettings
    from evalray.suites.simple import SimpleSuite
    from evalray.suites.takedown.settings import ScoreSettings, TakedownSettings
    from evalray.suites.utility.settings import UtilitySettings
    from evalray.suites.validate.settings import ValidateSettings
    from evalray.unlearning import UnlearnSettings, unlearn

__version__ = "0.1.0"
__all__ = [
    "Audit",
    "ConflictsSettings",
    "MemorizationSettings",
    "Message",
    "Metric",
    "ProbeSettings",
    "RobustnessSettings",
    "Run",
    "ScoreSettings",
    "SelfcheckSettings",
    "SimpleSuite",
    "TakedownSettings",
    "UnlearnSettings",
    "UtilitySettings",
    "ValidateSettings",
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
    "ConflictsSettings": "evalray.suites.conflicts.settings",
    "MemorizationSettings": "evalray.suites.memorization.settings",
    "Message": "evalray.methods",
    "Metric": "evalray.suites.analysis",
    "ProbeSettings": "evalray.suites.probe.settings",
    "RobustnessSettings": "evalray.suites.robustness.settings",
    "Run": "evalray.report",
    "ScoreSettings": "evalray.suites.takedown.settings",
    "SelfcheckSettings": "evalray.suites.selfcheck.settings",
    "SimpleSuite": "evalray.suites.simple",
    "TakedownSettings": "evalray.suites.takedown.settings",
    "UnlearnSettings": "evalray.unlearning",
    "UtilitySettings": "evalray.suites.utility.settings",
    "ValidateSettings": "evalray.suites.validate.settings",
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
