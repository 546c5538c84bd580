"""Suites say what to measure. A new one is a package here and a line in `SUITES`."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from evalray.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from evalray.settings import RunSettings
    from evalray.suites.analysis import Analysis
    from evalray.suites.base import Suite
    from evalray.suites.presentation import Presentation


@dataclass(frozen=True)
class Registration:
    """Each part is `module:Class` under this package, loaded only when it is needed."""

    settings_at: str
    suite_at: str
    analysis_at: str
    presentation_at: str

    @property
    def settings(self) -> "type[RunSettings]":
        return _load(self.settings_at)

    @property
    def suite(self) -> "type[Suite[Any]]":
        return _load(self.suite_at)

    @property
    def analysis(self) -> "type[Analysis]":
        return _load(self.analysis_at)

    @property
    def presentation(self) -> "type[Presentation]":
        return _load(self.presentation_at)


SUITES = {
    "takedown": Registration(
        "takedown.settings:TakedownSettings",
        "takedown.suite:TakedownSuite",
        "takedown.analysis:CopyingAnalysis",
        "takedown.presentation:CopyingPresentation",
    ),
    "score": Registration(
        "takedown.settings:ScoreSettings",
        "takedown.score:ScoreSuite",
        "takedown.analysis:CopyingAnalysis",
        "takedown.presentation:CopyingPresentation",
    ),
    "utility": Registration(
        "utility.settings:UtilitySettings",
        "utility.suite:UtilitySuite",
        "utility.analysis:UtilityAnalysis",
        "utility.presentation:UtilityPresentation",
    ),
    "memorization": Registration(
        "memorization.settings:MemorizationSettings",
        "memorization.suite:MemorizationSuite",
        "memorization.analysis:MemorizationAnalysis",
        "memorization.presentation:MemorizationPresentation",
    ),
    "validate": Registration(
        "validate.settings:ValidateSettings",
        "validate.suite:ValidateSuite",
        "validate.analysis:ValidateAnalysis",
        "validate.presentation:ValidatePresentation",
    ),
    "selfcheck": Registration(
        "selfcheck.settings:SelfcheckSettings",
        "selfcheck.suite:SelfcheckSuite",
        "selfcheck.analysis:SelfcheckAnalysis",
        "selfcheck.presentation:SelfcheckPresentation",
    ),
    "conflicts": Registration(
        "conflicts.settings:ConflictsSettings",
        "conflicts.suite:ConflictsSuite",
        "conflicts.analysis:ConflictsAnalysis",
        "conflicts.presentation:ConflictsPresentation",
    ),
    "robustness": Registration(
        "robustness.settings:RobustnessSettings",
        "robustness.suite:RobustnessSuite",
        "robustness.analysis:RobustnessAnalysis",
        "robustness.presentation:RobustnessPresentation",
    ),
}


def find_suite(name: str) -> Registration:
    if name not in SUITES:
        raise InputError(
            f"There is no suite '{name}'.{did_you_mean(name, SUITES)} "
            f"This evalray has {', '.join(SUITES)}."
        )
    return SUITES[name]


def _load(path: str) -> type[Any]:
    module, _, name = path.partition(":")
    found: type[Any] = getattr(import_module(f"{__name__}.{module}"), name)
    return found
