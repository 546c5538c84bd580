"""How the suites that grade replies record the rules by which they did."""

from typing import Any

from pydantic import Field

from evalray.metrics.answers import Normalization
from evalray.settings import Settings

# The key, in a run's identity, of how choices, labels, verdicts and sentences were read from
# replies. Runs without it took a reply's opening for its conclusion, and -1 for 1.
READING, READING_RULE = "reading_of_replies", 2


class NormalizationSettings(Settings):
    normalization: Normalization = Field(
        default="strict",
        description="How answers are compared. strict keeps signs, decimal points and symbols; "
        "paper drops them as the paper's code does, for comparison with its tables.",
    )

    def identity(self) -> dict[str, Any]:
        """Runs from before this setting had the paper's rule, and still resume under it."""
        identity = super().identity()
        if self.normalization == "paper":
            del identity["normalization"]
        return identity
