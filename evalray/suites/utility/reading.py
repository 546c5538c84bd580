"""Each task's data, through the reader of its kind."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from evalray.data import PASSAGES, Layout
from evalray.errors import InputError, did_you_mean
from evalray.suites.reading import no_rows
from evalray.suites.utility import articles, mmlu, mt_bench
from evalray.suites.utility.items import Item, fields_of
from evalray.suites.utility.settings import UtilitySettings


@dataclass(frozen=True)
class _Reader:
    layouts: tuple[Layout, ...]
    read: Callable[[UtilitySettings, str, dict[str, Any]], Iterator[list[Item]]]


_READERS = {
    "blocklisted": _Reader(articles.ARTICLE_LAYOUTS, articles.read_articles),
    "in_domain": _Reader(articles.ARTICLE_LAYOUTS, articles.read_articles),
    "mmlu": _Reader(mmlu.MMLU_LAYOUTS, mmlu.read_choices),
    "mt_bench": _Reader(mt_bench.MT_BENCH_LAYOUTS, mt_bench.read_conversations),
    "efficiency": _Reader(PASSAGES, articles.read_timed),
}


def read_task(settings: UtilitySettings, task: str, counts: dict[str, Any]) -> Iterator[list[Item]]:
    """The items that go through the model together. `counts` learns what was left out."""
    return _READERS[task].read(settings, task, counts)


def check_columns(settings: UtilitySettings) -> None:
    fields = {task: fields_of(_READERS[task].layouts) for task in settings.tasks}
    known = {
        name for task in fields for field in fields[task] for name in (field, f"{task}.{field}")
    }
    known |= {f"protect.{field}" for field in fields_of(PASSAGES) if settings.protect}
    for name in settings.column.keys() - known:
        raise InputError(
            f"--column names '{name}', which is no field of this run's tasks."
            f"{did_you_mean(name, known)} Write FIELD=NAME or TASK.FIELD=NAME."
        )


def nothing_to_run(settings: UtilitySettings, task: str, counts: dict[str, Any]) -> InputError:
    data = settings.tasks[task]
    if counts["too_short"]:
        return InputError(
            f"All texts read from {data} are too short for a passage. Check --column, or give "
            "hint and truth columns."
        )
    if counts["unusable"]:
        return InputError(
            f"No row read from {data} has a text with a question and an answer, or with a "
            "summary. Check the file and its column names."
        )
    return no_rows(settings, data)
