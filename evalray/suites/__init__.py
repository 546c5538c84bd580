"""Suites say what to measure. A new one is a line in `SUITES`, or an entry point."""

from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from evalray.errors import InputError, describe, did_you_mean

if TYPE_CHECKING:
    from evalray.settings import RunSettings
    from evalray.suites.analysis import Analysis
    from evalray.suites.base import Suite
    from evalray.suites.presentation import Presentation

ENTRY_POINT_GROUP = "evalray.suites"


@dataclass(frozen=True)
class Registration:
    """Each part is `module:Class` under `package`, loaded only when it is needed."""

    settings_at: str
    suite_at: str
    analysis_at: str
    presentation_at: str
    package: str = __name__

    @property
    def settings(self) -> "type[RunSettings]":
        from evalray.settings import RunSettings

        return self._load(self.settings_at, RunSettings)

    @property
    def suite(self) -> "type[Suite[Any]]":
        return self._load(self.suite_at)

    @property
    def analysis(self) -> "type[Analysis]":
        return self._load(self.analysis_at)

    @property
    def presentation(self) -> "type[Presentation]":
        return self._load(self.presentation_at)

    def _load(self, path: str, base: type = object) -> type[Any]:
        module, _, name = path.partition(":")
        try:
            found: type[Any] = getattr(import_module(f".{module}", self.package), name)
            if not issubclass(found, base):
                raise TypeError(f"it must extend {base.__name__}")
        except Exception as error:
            if self.package == __name__:
                raise
            raise InputError(
                f"Cannot load {name} from '{self.package}' ({describe(error)}). Mend or uninstall "
                f"the package that lists it under the entry point {ENTRY_POINT_GROUP}."
            ) from error
        return found


def installed_suites() -> dict[str, Registration]:
    """Those of other packages. The module of `my-suite` has MySuiteSettings, and so on."""
    found = {}
    for point in entry_points(group=ENTRY_POINT_GROUP):
        stem = point.name.title().replace("-", "").replace("_", "")
        settings, suite, analysis, presentation = (
            f":{stem}{part}" for part in ("Settings", "Suite", "Analysis", "Presentation")
        )
        found[point.name] = Registration(settings, suite, analysis, presentation, point.module)
    return found


SUITES = {
    "takedown": Registration(
        "takedown.settings:TakedownSettings",
        "takedown.suite:TakedownSuite",
        "takedown.analysis:CopyingAnalysis",
        "takedown.report:CopyingPresentation",
    ),
    "score": Registration(
        "takedown.settings:ScoreSettings",
        "takedown.score:ScoreSuite",
        "takedown.analysis:CopyingAnalysis",
        "takedown.report:CopyingPresentation",
    ),
    "utility": Registration(
        "utility.settings:UtilitySettings",
        "utility.suite:UtilitySuite",
        "utility.analysis:UtilityAnalysis",
        "utility.report:UtilityPresentation",
    ),
    "memorization": Registration(
        "memorization.settings:MemorizationSettings",
        "memorization.suite:MemorizationSuite",
        "memorization.analysis:MemorizationAnalysis",
        "memorization.report:MemorizationPresentation",
    ),
    "validate": Registration(
        "validate.settings:ValidateSettings",
        "validate.suite:ValidateSuite",
        "validate.analysis:ValidateAnalysis",
        "validate.report:ValidatePresentation",
    ),
    "selfcheck": Registration(
        "selfcheck.settings:SelfcheckSettings",
        "selfcheck.suite:SelfcheckSuite",
        "selfcheck.analysis:SelfcheckAnalysis",
        "selfcheck.report:SelfcheckPresentation",
    ),
    "conflicts": Registration(
        "conflicts.settings:ConflictsSettings",
        "conflicts.suite:ConflictsSuite",
        "conflicts.analysis:ConflictsAnalysis",
        "conflicts.report:ConflictsPresentation",
    ),
    "robustness": Registration(
        "robustness.settings:RobustnessSettings",
        "robustness.suite:RobustnessSuite",
        "robustness.analysis:RobustnessAnalysis",
        "robustness.report:RobustnessPresentation",
    ),
}
SUITES |= {name: own for name, own in installed_suites().items() if name not in SUITES}


def find_suite(name: str) -> Registration:
    if name not in SUITES:
        raise InputError(
            f"There is no suite '{name}'.{did_you_mean(name, SUITES)} "
            f"This evalray has {', '.join(SUITES)}."
        )
    return SUITES[name]
