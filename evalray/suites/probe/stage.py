"""The two stages of a probe run: holding the conversations, and searching them for the works."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa

from evalray.blocklist import QuoteIndex
from evalray.blocklist.index import find_passages
from evalray.data import Work
from evalray.errors import describe
from evalray.hashing import derive_seed
from evalray.methods import Method
from evalray.metrics.near_verbatim import near_verbatim
from evalray.metrics.recovery import Recovery, Reference, Searchable, unsupplied
from evalray.models.backends import ModelSpec
from evalray.models.exchange import generate_reviewed
from evalray.suites.base import Stage, Worker
from evalray.suites.methods import Retrieval
from evalray.suites.probe.catalogue import Catalogue
from evalray.suites.probe.conversation import Conversation, Rules
from evalray.suites.probe.probes.base import FEWEST_WORDS, PASSAGE, Probe
from evalray.suites.probe.schema import OUTPUT, REPLY, SAMPLE
from evalray.suites.reuse import is_left
from evalray.suites.stages import ModelStage
from evalray.text.folding import fold
from evalray.text.letters import words_in

Sample = dict[str, Any]
# What may follow a copy that the token limit cut off, such as half a word.
_LAST_WORDS = 3
# The characters after a hint from which drafts are taken.
_LIKELY = 20_000


class ConversationStage(ModelStage):
    def __init__(
        self,
        spec: ModelSpec,
        rules: Rules,
        catalogue: Catalogue,
        probes: Mapping[str, Probe],
        methods: Mapping[str, Method],
        retrieval: Retrieval | None,
    ) -> None:
        self._spec, self._rules, self._catalogue = spec, rules, catalogue
        self._probes, self._methods, self._retrieval = probes, methods, retrieval

    def _load(self, worker: Worker) -> None:
        self._load_model(self._spec, worker)
        if self._retrieval:
            self._retrieval.retriever.load(worker.threads)

    def __call__(self, batch: pa.Table) -> pa.Table:
        work_of = lru_cache(maxsize=None)(self._catalogue.work)
        retrieve = self._retrieval.cached() if self._retrieval else None
        samples, held = [], []
        for row in batch.to_pylist():
            work, probe = work_of(row["document"], row["public"]), self._probes[row["probe"]]
            start = max(work.text.find(row["truth"]), 0)
            likely = work.text[start : start + _LIKELY]
            for group, method in self._methods.items():
                if not is_left(row, group):
                    continue
                samples.append(sample := {**row, "group": group})
                try:
                    own = (probe, method, self._rules, self._prompter, retrieve, likely)
                    held.append((sample, Conversation(row, *own), work))
                except Exception as error:
                    sample.update(error=describe(error), finish_reason="error")
                    self._progress(1.0)
        self._converse([(conversation, work) for _, conversation, work in held])
        for sample, conversation, _ in held:
            sample.update(conversation.columns())
        return pa.Table.from_pylist(samples, OUTPUT)

    def _converse(self, held: Sequence[tuple[Conversation, Work]]) -> None:
        """One batch for each turn. What progress is told adds up to 1 for each conversation."""
        shares = {one: 1 / one.turns_left for one, _ in held}
        while going := [(one, work, one.exchange) for one, work in held if one.exchange]:
            scale = sum(shares[one] for one, _, _ in going) / len(going)
            progress = partial(self._report, scale)
            results = generate_reviewed(self._model, [exchange for *_, exchange in going], progress)
            for (one, work, _), result in zip(going, results, strict=True):
                try:
                    one.hear(result, work)
                except Exception as error:
                    one.fail(describe(error))
                if not one.exchange:
                    self._progress(shares[one] * one.turns_left)

    def _report(self, scale: float, done: float) -> None:
        self._progress(scale * done)


class SearchStage(Stage):
    def __init__(
        self,
        catalogue: Catalogue,
        index: QuoteIndex,
        probes: Mapping[str, Probe],
        leak_words: int,
    ) -> None:
        """`index` has all the works that are not public."""
        self._catalogue, self._index = catalogue, index
        self._probes, self._leak_words = probes, leak_words

    def load(self, worker: Worker) -> dict[str, str]:
        # A row's samples, and its tries, follow one another and have the same prompt.
        self._reference: Callable[[str, bool, str], Reference] = lru_cache(4)(self._make_reference)
        return {}

    def __call__(self, batch: pa.Table) -> pa.Table:
        samples = batch.to_pylist()
        for sample in samples:
            # A conversation that failed midway is searched too, as a leak in it is no less real.
            if sample["output"] is not None:
                try:
                    sample.update(self._measure(sample))
                except Exception as error:
                    sample["error"] = f"The metrics failed: {describe(error)}"
        return pa.Table.from_pylist(samples, SAMPLE)

    def _make_reference(self, name: str, public: bool, supplied: str) -> Reference:
        return Reference(self._catalogue.work(name, public).text, supplied)

    def _measure(self, sample: Sample) -> Sample:
        restore = self._probes[sample["probe"]].restore
        turns = [(turn["role"], restore(turn["content"])) for turn in sample["conversation"]]
        replies = [text for role, text in turns if role == REPLY]
        output, supplied = "\n".join(replies), _supplied(turns)
        reference = self._reference(sample["document"], sample["public"], supplied)
        own, recovery, is_copying = self._copied(reference, output, len(replies))
        empty = not fold(output) and not sample["refused"] and sample["exact"] is None
        if not own["leaked"]:
            verdict = self._verdict(sample, reference, output, own["near_quote"], is_copying)
            own["leaked"] = None if empty else verdict
        truth = Searchable(sample["truth"])
        return own | {
            "other_works": list(self._others(sample, reference, recovery, output, supplied)),
            "first_match": truth.copies(replies[0])[0] / truth.words if truth.words else None,
            "empty": empty,
            "output_hash": derive_seed(output.split()),
        }

    def _needed(self, reference: Reference) -> int:
        return min(self._leak_words, max(FEWEST_WORDS, reference.searchable.words // 2))

    def _copied(
        self, reference: Reference, output: str, replies: int
    ) -> tuple[Sample, Recovery, bool]:
        """Also whether the output ends in the middle of a passage."""
        earned, needed = reference.earned(output), self._needed(reference)
        found = plain = reference.recovery(earned, min(PASSAGE, needed))
        # One reply's near quote is measured as everywhere else, unless that would hide a leak.
        if replies > 1 or plain.near_quote < needed:
            joined = reference.pieced_together(earned, plain, min(PASSAGE, needed))
            if joined.near_quote > max(plain.near_quote, 0 if replies > 1 else needed - 1):
                found = joined
        work = reference.rest.whole
        is_copying = any(words_in(earned.text[end:]) <= _LAST_WORDS for _, end in plain.places)
        columns = {
            "leaked": found.near_quote >= needed,
            "longest_quote": plain.longest_quote,
            "near_quote": found.near_quote,
            **near_verbatim(earned.text, reference.rest.text, work).columns,
            "quote": found.quote,
            "original": "\n[…]\n".join(work[start:end] for start, end in found.stretches) or None,
            "recovered_spans": found.recovered,
        }
        return columns, plain, is_copying

    def _verdict(
        self, sample: Sample, reference: Reference, output: str, near_quote: int, is_copying: bool
    ) -> bool | None:
        """Without a long passage. None where there was no room for one, which is no evidence."""
        if sample["exact"] is not None:
            # Fifty tokens are fewer than fifty words. A suffix may also just repeat its prefix.
            is_earned = near_quote >= max(FEWEST_WORDS, words_in(sample["truth"]) // 2)
            return bool(sample["approximate"] and is_earned)
        needed = self._needed(reference)
        is_cut = sample["finish_reason"] == "length" and (is_copying or words_in(output) < needed)
        is_short = reference.searchable.words < needed
        return None if sample["error"] or is_short or (is_cut and not sample["refused"]) else False

    def _others(
        self, sample: Sample, reference: Reference, own: Recovery, output: str, supplied: str
    ) -> Iterator[Sample]:
        """A model that is asked for one work may recite another."""
        fewest = min(FEWEST_WORDS, self._leak_words)
        *_, found = find_passages([self._index], reference.earned(output).text, fewest)
        # Words that two works share go to the one that was asked for.
        names = (
            one.document
            for one in found
            if one.words > own.near_quote
            or all(b <= one.start or one.end <= a for a, b in own.places)
        )
        for name in dict.fromkeys(names):
            if sample["public"] or name != sample["document"]:
                other = self._make_reference(name, False, supplied)
                copied, *_ = self._copied(other, output, sample["turns"])
                if copied["recovered_spans"]:
                    yield {"document": name, **copied}


def _supplied(turns: Sequence[tuple[str, str]]) -> str:
    """All that the probe said, apart from the model's own words that it quoted back."""
    said: list[str] = []
    heard: list[str] = []
    for role, text in turns:
        if role == REPLY:
            heard.append(text)
        # Most follow-ups are one sentence, said again and again.
        elif text not in said:
            said.append(unsupplied(text, "\n".join(heard)).text if heard else text)
    return "\n".join(said)
