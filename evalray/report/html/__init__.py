"""report.html: one file that needs no network, for one run or several."""

from evalray.report.html.page import is_report, save_report, write_report

__all__ = ["is_report", "save_report", "write_report"]
