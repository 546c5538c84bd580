"""Where stages run: Ray Data actor pools, or a plain loop. The only code that uses Ray."""

from evalray.execution.executor import Executor, Work, open_executor
from evalray.execution.progress import ProgressBar
from evalray.execution.spool import Spool

__all__ = ["Executor", "ProgressBar", "Spool", "Work", "open_executor"]
