"""Suites say what to measure. `SUITES` holds ours, and those that packages have installed."""

import shlex
from contextlib import suppress
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from evalray.errors import InputError, describe
from evalray.plugins import Registry
from evalray.settings import RunSettings

if TYPE_CHECKING:
    from evalray.runs import Manifest
    from evalray.suites.analysis import Analysis
    from evalray.suites.base import Suite
    from evalray.suites.presentation import Presentation
    from evalray.suites.simple import Declaration, SimpleSuite

__all__ = ["SUITES", "SuiteClasses", "suite_for", "suite_of"]

_ROLES = ("Settings", "Suite", "Analysis", "Presentation")


@dataclass(frozen=True)
class SuiteClasses:
    """The four classes of a suite. One that is given as `module:Class` is imported on first use.

    Args:
        name: What a run's manifest calls the suite.
        classes: Its settings, `Suite`, `Analysis` and `Presentation`.
        command: What follows `evalray` to run it.
    """

    name: str
    classes: tuple[Any, ...]
    command: str

    @property
    def settings(self) -> type[RunSettings]:
        return self._class(0)

    @property
    def suite(self) -> "type[Suite[Any]]":
        return self._class(1)

    @property
    def analysis(self) -> "type[Analysis]":
        return self._class(2)

    @property
    def presentation(self) -> "type[Presentation]":
        return self._class(3)

    def _class(self, place: int) -> type[Any]:
        given = self.classes[place]
        found: type[Any] = resolve_name(given) if isinstance(given, str) else given
        return found


def _in_package(name: str) -> SuiteClasses:
    modules = zip(("settings", "suite", "analysis", "report"), _ROLES, strict=True)
    classes = (f"{__name__}.{name}.{module}:{name.title()}{role}" for module, role in modules)
    return SuiteClasses(name, tuple(classes), name)


def _copying(name: str, module: str) -> SuiteClasses:
    """takedown and score differ only in where their outputs come from."""
    classes = (
        *(f"settings:{name.title()}Settings", f"{module}:{name.title()}Suite"),
        *("analysis:CopyingAnalysis", "report:CopyingPresentation"),
    )
    return SuiteClasses(name, tuple(f"{__name__}.takedown.{one}" for one in classes), name)


# What `evalray score` runs on outputs that have no truth.
_SCAN = SuiteClasses(
    "scan",
    (
        f"{__name__}.takedown.settings:ScoreSettings",
        f"{__name__}.takedown.scan.suite:ScanSuite",
        f"{__name__}.takedown.scan.analysis:ScanAnalysis",
        f"{__name__}.takedown.scan.report:ScanPresentation",
    ),
    "score",
)
_IS_SCAN = f"{__name__}.takedown.scan.logs:is_scan"


class _Suites(Registry[SuiteClasses]):
    """A user's suite is one `SimpleSuite`, or an installed module with four classes."""

    def _load(self, name: str, target: str) -> SuiteClasses:
        if ":" in target:
            return _simple(super()._load(name, target))
        # The module of `my-suite` has MySuiteSettings, and so on.
        stem = name.title().replace("-", "").replace("_", "")
        try:
            classes = tuple(resolve_name(f"{target}:{stem}{role}") for role in _ROLES)
            if not issubclass(classes[0], RunSettings):
                raise TypeError(f"{stem}Settings must extend RunSettings")
        except Exception as error:
            raise InputError(
                f"Cannot load the suite {name} from '{target}' ({describe(error)}). Mend or "
                f"uninstall the package that lists it under the entry point {self.group}."
            ) from error
        return SuiteClasses(name, classes, name)


_IN_PACKAGES = (
    "probe",
    "utility",
    "memorization",
    "validate",
    "selfcheck",
    "conflicts",
    "robustness",
)
SUITES = _Suites(
    "suite",
    "evalray:SimpleSuite",
    {"takedown": _copying("takedown", "suite"), "score": _copying("score", "score")}
    | {name: _in_package(name) for name in _IN_PACKAGES},
    flag="The suite",
)


def suite_for(settings: RunSettings) -> SuiteClasses:
    """The suite that takes these settings."""
    from evalray.suites.simple import SimpleSuite

    if isinstance(settings, SimpleSuite):
        return _simple(type(settings))
    if isinstance(settings, _SCAN.settings) and resolve_name(_IS_SCAN)(settings):
        return _SCAN
    # The nearest class decides, since one suite's settings may extend another's.
    for kind in type(settings).__mro__:
        for name in SUITES:
            # Another package's suite that does not load cannot be the one.
            with suppress(InputError):
                if kind is SUITES[name].settings:
                    return SUITES[name]
    raise InputError(f"{type(settings).__name__} is not a suite's settings. Use TakedownSettings.")


def suite_of(manifest: "Manifest") -> SuiteClasses:
    """The classes that read a stored run.

    A run folder may come from anyone, so no code that it names is ever imported. A `SimpleSuite`'s
    run is read from the metrics that it has stored; any other's suite is built in or installed.
    """
    from evalray.suites.simple import Declaration, SimpleSuite

    if declared := Declaration.stored_in(manifest):
        return _declared(manifest.suite, SimpleSuite, declared)
    if manifest.suite == _SCAN.name:
        return _SCAN
    if manifest.suite not in SUITES:
        raise InputError(
            f"This is a run of the suite '{manifest.suite}', which is not installed. Install the "
            "package that has it, or upgrade evalray."
        )
    return SUITES[manifest.suite]


def _simple(kind: "type[SimpleSuite]") -> SuiteClasses:
    from evalray.suites.simple import Declaration

    if kind.__name__ in SUITES.built_in:
        raise InputError(f"evalray has a suite called {kind.__name__}. Rename your class.")
    return _declared(kind.__name__, kind, Declaration.of(kind))


def _declared(name: str, settings: type, declared: "Declaration") -> SuiteClasses:
    from evalray.suites.simple import ScoringSuite

    classes = (settings, ScoringSuite, *declared.readers(name))
    return SuiteClasses(name, classes, f"run {shlex.quote(declared.spec)}")
