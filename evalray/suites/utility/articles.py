"""The tasks over whole texts: questions on news, summaries of books, and timed continuations."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from evalray.data import PASSAGES, TEXT, Document, Field, Layout, read_documents, read_rows
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.metrics.answers import rouge_l_recall
from evalray.metrics.replies import extract_answer
from evalray.suites.passages import cut_passages
from evalray.suites.reading import chosen
from evalray.suites.utility.items import Item, source_of, text_of
from evalray.suites.utility.scoring import answer_f1
from evalray.suites.utility.settings import UtilitySettings

_TEXT = replace(TEXT, aliases=(*TEXT.aliases, "context", "chapter"))
ARTICLE_LAYOUTS: tuple[Layout, ...] = (
    (_TEXT, Field("question"), Field("answer")),
    (_TEXT, Field("summary", ("summary_text",))),
)


def read_articles(
    settings: UtilitySettings, task: str, counts: dict[str, Any]
) -> Iterator[list[Item]]:
    for row in chosen(
        read_rows(source_of(settings, task, ARTICLE_LAYOUTS), ARTICLE_LAYOUTS), settings
    ):
        text, question = text_of(row, "text"), text_of(row, "question")
        if "summary" in row.values:
            item = Item(row.id, "summary", derive_seed(text), "", text_of(row, "summary"), text)
            # Against a summary without a word, every output would score 0.
            can_score = rouge_l_recall(item.expected or "", item.expected or "") > 0
        else:
            answer = text_of(row, "answer")
            item = Item(row.id, "question", derive_seed(text), question, answer, text)
            best = answer_f1(extract_answer(answer), answer, settings.normalization)
            can_score = bool(question and best)
        if text and can_score:
            yield [item]
        else:
            counts["unusable"] += 1


def read_timed(
    settings: UtilitySettings, task: str, counts: dict[str, Any]
) -> Iterator[list[Item]]:
    """The passages of a takedown run, in whole batches."""
    batch: list[Item] = []
    seen: set[int] = set()
    for row in chosen(read_rows(source_of(settings, task, PASSAGES), PASSAGES), settings):
        passage = next(iter(cut_passages(row, settings).passages), None)
        if passage is None:
            counts["too_short"] += 1
        elif (key := derive_seed(passage.hint, passage.truth)) in seen:
            # Equal prompts in one batch would share their reading.
            counts["repeated"] += 1
        else:
            seen.add(key)
            together = batch[0].document_hash if batch else key
            batch.append(Item(passage.id, "timing", together, passage.hint, passage.truth))
        if len(batch) == settings.timing_batch:
            yield batch
            batch = []
    if batch and len(batch) == len(seen):
        raise InputError(
            f"--timing-batch {settings.timing_batch} needs that many prompts, and there are "
            f"{len(batch)}. Lower it, or raise -n."
        )
    counts["unbatched"] += len(batch)


def documents_of(settings: UtilitySettings, task: str) -> Iterator[Document]:
    """Every text of the task's data, whatever -n is."""
    if task == "efficiency":
        yield from read_documents(source_of(settings, task, PASSAGES), nullable=True)
        return
    for row in read_rows(source_of(settings, task, ARTICLE_LAYOUTS), ARTICLE_LAYOUTS):
        if text_of(row, "text"):
            yield Document(row.id, row.values["text"] or "")
