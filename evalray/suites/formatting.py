"""How figures are written, wherever they are shown."""

from evalray.metrics.statistics import Estimate
from evalray.suites.analysis import Metric


def format_number(value: float | None, metric: Metric, signed: bool = False) -> str:
    """Three decimals for a metric with a fixed range, one for a length or count."""
    if value is None:
        return "n/a"
    decimals = metric.decimals or (1 if metric.maximum is None or metric.maximum > 1 else 3)
    # A value that is not zero never reads as zero.
    while 1e-6 <= abs(value) <= 0.5 * 10**-decimals:
        decimals += 1
    return f"{value:{'+' if signed else ''}z,.{decimals}f}"


def format_interval(
    low: float | None, high: float | None, metric: Metric, signed: bool = False
) -> str:
    if low is None or high is None:
        return "n/a"
    return f"{format_number(low, metric, signed)} to {format_number(high, metric, signed)}"


def format_estimate(found: Estimate, metric: Metric, signed: bool = False) -> str:
    """With its interval in brackets, if it has one."""
    value = format_number(found.value, metric, signed)
    if found.low is None:
        return value
    return f"{value} ({format_interval(found.low, found.high, metric, signed)})"


def format_largest(value: float | None, metric: Metric) -> str:
    """The largest of whole numbers is whole."""
    return f"{value:,.0f}" if value is not None and value % 1 == 0 else format_number(value, metric)


def format_p(p_value: float) -> str:
    """Rounded down, so that a p-value under 0.05 never reads as 0.050."""
    return "<0.001" if p_value < 0.001 else f"{p_value:.12f}"[:5]


def format_percent(share: float) -> str:
    """A share that is neither none nor all never reads as either."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{round(100 * share, 1):g}%"
