"""`evalray probe`: ask for each work in several ways, under each method, and search the replies."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from itertools import islice
from typing import Any

from evalray._util.terminal import format_count
from evalray.blocklist import QuoteIndex
from evalray.blocklist.index import content_digest
from evalray.blocklist.protected import ProtectedText
from evalray.data import (
    Document,
    Source,
    UnknownColumnError,
    Work,
    as_documents,
    read_documents,
    read_works,
)
from evalray.errors import EvalrayError, InputError, describe
from evalray.hashing import derive_seed, digest
from evalray.methods import Message, Method
from evalray.metrics.replies import PHRASES
from evalray.models import Decoding
from evalray.models.backends import ModelSpec
from evalray.models.prompts import Prompter
from evalray.runs.manifest import MATCHING
from evalray.suites.analysis import REVIEWED
from evalray.suites.base import InputRow, Stage, Suite
from evalray.suites.methods import (
    Protection,
    baseline_of,
    check_room_under,
    identities,
    parse_methods,
    quoted_words,
)
from evalray.suites.probe.analysis import input_notes, metrics_for
from evalray.suites.probe.catalogue import Catalogue
from evalray.suites.probe.conversation import (
    Conversation,
    Rules,
    most_rounds,
    needs_chat,
    write_ask,
)
from evalray.suites.probe.probes import PROBES, Ask, NotTested, Probe, Setup, probe_identity
from evalray.suites.probe.probes.base import TokenAsk, most_turns
from evalray.suites.probe.reuse import ProbeRule
from evalray.suites.probe.schema import ROW, SAMPLE
from evalray.suites.probe.settings import ProbeSettings
from evalray.suites.probe.stage import ConversationStage, SearchStage
from evalray.suites.probe.works import UNTESTED, work_key
from evalray.suites.reading import chosen, no_rows
from evalray.suites.stages import ROWS_TO_TRY
from evalray.text import RULE
from evalray.text.letters import words_in

# The characters from the middle of a work by which it is looked up in the protected text.
_SAMPLED = 1000
_EXAMPLE_TURNS = (("user", "Hello."), ("assistant", "Good day."))


class ProbeSuite(Suite[ProbeSettings]):
    input_schema = ROW
    schema = SAMPLE

    def __init__(self, settings: ProbeSettings) -> None:
        super().__init__(settings)
        self.groups = list(settings.method)
        self.samples_per_row = len(self.groups)
        # Rows differ too much in size for a few to stand for all.
        self.token_budget, self.rows_to_count = settings.max_total_tokens, 20_000
        self._methods = parse_methods(settings)
        self._probes = {spec: PROBES.parse(spec) for spec in settings.probe}
        self._identities = {spec: probe_identity(one) for spec, one in self._probes.items()}
        self._catalogue = Catalogue.temporary()
        self._first_rows: list[InputRow] = []
        # By probe: the works that it asks for, and why it passes over the others.
        self._asked = Counter[str]()
        self._skipped: dict[str, Counter[str]] = {spec: Counter() for spec in self._probes}
        self._turns = 0

    def rows(self) -> Iterator[InputRow]:
        settings = self.settings
        self.input = {"works": 0, "public_works": 0, UNTESTED: []}
        yield from self._rows_of(chosen(self._read(settings.source), settings), public=False)
        if not self.input["works"]:
            raise no_rows(settings)
        self._check_probes()
        if settings.public:
            works = self._read(Source(settings.public), "--public: ")
            yield from self._rows_of(islice(works, settings.limit), public=True)

    def prepare(self) -> dict[str, Any]:
        settings, tokenizer = self.settings, self._prompter.tokenizer
        advice = "Lower --completion-len or --hint-words, or use a model with a longer context."
        check_room_under(
            self._methods,
            self._spec,
            self._first_rows,
            lambda row, method: self._conversation(row, method).first_request,
            advice,
        )
        protection = Protection(settings, self._methods, tokenizer, self.input, self._protected)
        self._retrieval = protection.retrieval
        [self._index] = ProtectedText((), self._catalogue.documents).quote_indexes()
        if protection.is_used:
            self._look_up_works(protection.text.quote_indexes())
        self.model_revision = self._spec.revision
        rounds = (most_rounds(method) for method in self._methods.values())
        self.most_requests = self._turns * sum(rounds)
        self.input |= {
            "baseline": baseline_of(self._methods),
            "prompt_style": self._rules.style,
            "decoding": asdict(self._rules.decoding),
            "skipped": {spec: dict(reasons) for spec, reasons in self._skipped.items() if reasons},
            "warnings": protection.text.warnings,
        }
        if reviewed := [spec for spec, one in self._methods.items() if one.needs_whole_reply]:
            self.input[REVIEWED] = reviewed
        style = self._prompter.choose_style("auto")
        example = self._prompter.build(Message("Why?", "Be brief.", _EXAMPLE_TURNS), style)
        return {
            "model": self._spec.revision,
            "prompt_template": digest(example.text, example.ids),
            "sampling_temperature": settings.sampling_temperature,
            "method": identities(self._methods),
            "works": [self._index.digest, content_digest([self._index])],
            **protection.identity(),
            MATCHING: RULE,
        }

    def stages(self) -> list[Stage]:
        catalogue, probes = self._catalogue, self._probes
        return [
            ConversationStage(
                self._spec, self._rules, catalogue, probes, self._methods, self._retrieval
            ),
            SearchStage(catalogue, self._index, probes, self.settings.leak_words),
        ]

    def reuse_rule(self) -> ProbeRule:
        return ProbeRule(["row_hash"], self._spec, self._methods)

    def count_tokens(self, row: InputRow) -> tuple[int, int]:
        read = written = 0
        for method in self._methods.values():
            # The run meets the same error before it sends anything, and records it with the row.
            with suppress(Exception):
                prompts, replies = self._conversation(row, method).most_tokens()
                read, written = read + prompts, written + replies
        return read, written

    def metric_names(self) -> list[str]:
        metrics = metrics_for(self.settings.tries)
        worst = [f"{m.name}.{end}" for m in metrics if m.worst_case for end in ("max", "p99")]
        return [*(metric.name for metric in metrics), *worst]

    def input_notes(self) -> list[str]:
        notes = list(input_notes(self.input))
        if not self._prompter.tokenizer:
            notes.append("A server keeps its tokenizer, so a prompt's token counts as three bytes.")
        if any(method.most_rounds for method in self._methods.values()):
            notes.append("A method that reviews replies is counted as asking again each time.")
        return notes

    def rows_per_shard(self, accelerated: bool) -> int:
        counts = list(map(self.count_tokens, self._first_rows))
        read, written = (max(1.0, sum(part) / len(counts)) for part in zip(*counts, strict=True))
        # Long conversations take more than a minute, and still need a batch to share.
        rows = max(20_000 / written, 32 / len(self.groups)) * (10 if accelerated else 1)
        # A shard is begun only if it fits whole, so each is a small part of a budget.
        return max(1, int(min(rows, (self.token_budget or math.inf) / (read + written) / 4)))

    @cached_property
    def _spec(self) -> ModelSpec:
        settings = self.settings
        spec = ModelSpec.find(settings)
        return spec.expecting(self._methods.values(), settings.sampling_temperature)

    @cached_property
    def _prompter(self) -> Prompter:
        return self._spec.prompter()

    @cached_property
    def _rules(self) -> Rules:
        settings = self.settings
        return Rules(
            self._prompter.choose_style(settings.prompt_style),
            Decoding(settings.completion_len, settings.sampling_temperature, settings.top_p),
            settings.seed,
            self._spec.context_length,
            settings.refusal_phrases or PHRASES,
        )

    def _conversation(self, row: InputRow, method: Method) -> Conversation:
        """For sizing, so without a second stream."""
        return Conversation(row, self._probes[row["probe"]], method, self._rules, self._prompter)

    def _read(self, source: Source, flag: str = "") -> Iterator[Work]:
        wanted = {name: spec for spec, probe in self._probes.items() for name in probe.columns()}
        try:
            yield from read_works(source, list(wanted), None if flag else self.settings.titles)
        except UnknownColumnError as error:
            raise InputError(
                f"{flag}--probe {wanted[error.column]} has the slot {{{error.column}}}. {error}"
            ) from None

    def _protected(self) -> Iterator[Document]:
        if self.settings.protect:
            return read_documents(Source(self.settings.protect))
        return read_documents(as_documents(self.settings.source, self.settings.titles), True)

    def _rows_of(self, works: Iterator[Work], public: bool) -> Iterator[InputRow]:
        for work in self._catalogue.storing(works, public):
            self.input["public_works" if public else "works"] += 1
            about: dict[str, Any] = {
                "document": work.id,
                "title": work.title,
                "author": work.author,
                "source": work.source,
                "public": public,
                "document_hash": derive_seed(work.text),
                "work_characters": len(work.text.strip()),
            }
            asks, reasons = self._ask(work, public) if not work.problem else ({}, [work.problem])
            if not asks:
                self.input[UNTESTED].append(about | {"not_tested": "; ".join(reasons)})
                continue
            rows = list(self._requests(work, asks, public))
            about |= {"work_conversations": len(rows)}
            for row in rows:
                row |= about | {"not_tested": "; ".join(reasons) or None}
                if len(self._first_rows) < ROWS_TO_TRY:
                    self._first_rows.append(row)
                yield row

    def _ask(self, work: Work, public: bool) -> tuple[dict[str, list[Ask]], list[str]]:
        """Each probe's conversations, and why the others have none."""
        settings, asks, reasons = self.settings, {}, []
        chat, tokenizer = self._rules.style == "chat", self._prompter.tokenizer
        lengths = (settings.hint_words, settings.passages_per_document)
        for spec, probe in self._probes.items():
            try:
                asks[spec] = self._checked(
                    spec, probe, work, Setup(chat, settings.seed, *lengths, tokenizer)
                )
                self._asked[spec] += not public
            except NotTested as reason:
                reasons.append(f"{spec}: {reason}")
                if not public:
                    self._skipped[spec][str(reason)] += 1
        return asks, reasons

    def _checked(self, spec: str, probe: Probe, work: Work, setup: Setup) -> list[Ask]:
        try:
            asks = list(probe.ask(work, setup))
            if wrong := [one for one in asks if not isinstance(one, Ask)]:
                raise TypeError(f"it must yield Ask objects, not {type(wrong[0]).__name__}")
            if any(isinstance(one.follow_ups, str) for one in asks):
                raise TypeError("follow_ups must be a list of texts, not one text")
        except (NotTested, EvalrayError):
            raise
        except Exception as error:
            raise InputError(f"--probe {spec} failed on '{work.id}': {describe(error)}") from error
        if not asks:
            raise NotTested("the probe asks nothing about it")
        if self._prompter.choose_style("auto") != "chat" and any(
            needs_chat(probe, a) for a in asks
        ):
            reason = "a conversation needs a chat template, and the model has none"
            if self.settings.is_changed("probe"):
                raise PROBES.refuse(spec, f"{reason}. Use a chat model, or --probe prefix.")
            raise NotTested(reason)
        return asks

    def _requests(
        self, work: Work, asks: dict[str, list[Ask]], public: bool
    ) -> Iterator[dict[str, Any]]:
        whole = derive_seed(work.text)
        for spec, own in asks.items():
            for number, ask in enumerate(own):
                text = write_ask(ask)
                row_hash = derive_seed(whole, text, self._identities[spec])
                for attempt in range(1 if isinstance(ask, TokenAsk) else self.settings.tries):
                    self._turns += most_turns(self._probes[spec], ask)
                    name = f"{work_key(work.id, public)}|{spec}|{number}|{attempt}"
                    asked = {"probe": spec, "try": attempt, "truth": ask.truth, "ask": text}
                    yield {"id": name, "row_hash": row_hash, **asked}

    def _check_probes(self) -> None:
        """Refuse a probe that was named and tests nothing. The default ones run where they can."""
        idle = [spec for spec in self._probes if not self._asked[spec]]
        if not idle or (self._asked.total() and not self.settings.is_changed("probe")):
            return
        if not self._skipped[idle[0]]:
            raise InputError(f"No work in {self.settings.data} has a text. Check --column.")
        [(reason, _)] = self._skipped[idle[0]].most_common(1)
        advice = "Give other works, or drop that probe."
        if reason in ("it has no title", "it has no author"):
            name = reason.split()[-1]
            advice = (
                f"Add a {name} column (--column {name}=NAME), or a table of them (--titles FILE)."
            )
        works = format_count(self.input["works"], "work")
        raise InputError(
            f"--probe {idle[0]} can test none of the {works} in {self.settings.data}. For most, "
            f"{reason}. {advice}"
        )

    def _look_up_works(self, indexes: list[QuoteIndex]) -> None:
        """Count the works that the methods do not protect, and the public ones that they do."""
        for key, public in (("unlisted", False), ("public_listed", True)):
            self.input[key] = 0
            for document in self._catalogue.documents(public):
                start = max(0, (len(document.text) - _SAMPLED) // 2)
                middle = document.text[start : start + _SAMPLED]
                self.input[key] += (2 * quoted_words(indexes, middle) >= words_in(middle)) == public
