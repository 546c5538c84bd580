"""An audit: several suites over one or more models, with one report."""

from evalray.auditing.running import audit
from evalray.report.audit import open_audit

__all__ = ["audit", "open_audit"]
