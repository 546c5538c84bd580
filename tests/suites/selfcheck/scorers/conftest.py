from tests.suites.selfcheck.scorers.support import models

__all__ = ["models"]
