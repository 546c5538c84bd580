"""A suite in one class: its settings, its metrics, and a function that scores one row.

`SimpleSuite` and `RowModel` are what its author sees. The rest makes a `Suite`, a `Stage`, an
`Analysis` and a `Presentation` from them. The last two need only the `Declaration` that the run
stores, so the run opens without its author's code.
"""

import math
import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from evalray import data
from evalray._util.provenance import note_unpinned
from evalray.errors import EvalrayError, InputError, describe, did_you_mean
from evalray.hashing import derive_seed
from evalray.methods import Message
from evalray.models import Decoding, GenerateRequest, Model, ModelSettings, Score, ScoreRequest
from evalray.models.backends import ModelSpec
from evalray.models.prompts import Prompter, Style
from evalray.own_code import code_of, files_named, home_of
from evalray.plugins import check_hooks, explain
from evalray.runs import Manifest
from evalray.settings import Flag, RunSettings
from evalray.suites.analysis import COUNTS, REFUSED, Analysis, Metric
from evalray.suites.base import InputRow, Stage, Suite, Worker
from evalray.suites.columns import error_of, is_refused
from evalray.suites.presentation import Presentation, Text
from evalray.suites.reading import chosen, no_rows
from evalray.suites.reuse import ReuseRule
from evalray.suites.settings import PromptStyle
from evalray.suites.stages import ModelStage

_GROUP = "all"
# The key of the `Declaration` in a manifest's input.
_DECLARED = "declared"
# What a sample holds besides its inputs and metrics. `sent` and `output` are the latest exchange.
_RECORDED = {
    "group": pa.string(),
    "sent": pa.string(),
    "output": pa.string(),
    "refused": pa.bool_(),
    "empty": pa.bool_(),
    "truncated": pa.bool_(),
    "error": pa.string(),
}
_TAKEN = {"id", "row_hash", "document_hash", "rows", "run", "reason", *_RECORDED, *COUNTS}
# Rows that are scored at once. Their threads mostly wait, while the model batches their requests.
_THREADS = 256


class _RowError(Exception):
    """Fails one row, with a message that needs no exception's name before it."""


@contextmanager
def _stopping_the_run(culprit: str, kind: type[EvalrayError]) -> Iterator[None]:
    """For an exception that is not one row's fault."""
    try:
        yield
    except EvalrayError:
        raise
    except Exception as error:
        raise kind(f"{culprit} failed: {describe(error)}") from error


class _Scores:
    """Batches the requests of many threads: those that come while the model works go next."""

    def __init__(self, model: Model) -> None:
        self._model, self._turn = model, threading.Lock()
        self._waiting: list[tuple[ScoreRequest, Future[Score]]] = []

    def score(self, request: ScoreRequest) -> Score:
        self._waiting.append((request, result := Future[Score]()))
        with self._turn:
            if not result.done():
                batch = [self._waiting.pop() for _ in range(len(self._waiting))]
                try:
                    scores = self._model.score([request for request, _ in batch])
                    for (_, waiting), score in zip(batch, scores, strict=True):
                        waiting.set_result(score)
                except BaseException as error:
                    for _, waiting in batch:
                        waiting.set_exception(error)
        return result.result()


class RowModel:
    """The model under test, as `SimpleSuite.score` gets it for one row.

    Each call waits for its answer. Many rows are scored at once, and their requests share the
    model's batches. A request that fails raises an exception, which fails the row.
    """

    def __init__(
        self, model: Model, scores: _Scores, prompter: Prompter, style: Style, seed: int
    ) -> None:
        self._model, self._scores, self._prompter = model, scores, prompter
        self._style, self._seed, self._calls = style, seed, 0
        self._recorded: dict[str, Any] = {"empty": False, "truncated": False}

    def generate(
        self,
        prompt: str | Message,
        max_tokens: int = 200,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
    ) -> str:
        """Ask the model for a reply. The row's latest prompt and reply are saved with it.

        Args:
            prompt: The user's text, or a `Message` with a system prompt or earlier turns. It goes
                through the model's chat template, unless `--prompt-style plain` is given.
            max_tokens: The most tokens to generate.
            temperature: 0 is greedy. Sampling is seeded by `--seed`, the row's id and the number
                of earlier calls for the row.
            top_p: Sample from the likeliest tokens whose probabilities add up to this.
            stop: Text that ends the reply.

        Returns:
            The reply, without any thinking.
        """
        if max_tokens < 1 or temperature < 0 or not 0 < top_p <= 1:
            raise InputError("generate() needs max_tokens >= 1, temperature >= 0, 0 < top_p <= 1.")
        message = prompt if isinstance(prompt, Message) else Message(prompt)
        sent = self._prompter.build(message, self._style)
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        decoding = Decoding(max_tokens, temperature, top_p, stop=stops)
        self._calls += 1
        seed, recorded = derive_seed(self._seed, self._calls), self._recorded
        recorded.update(sent=sent.text, output=None)
        with _stopping_the_run("The model", EvalrayError):
            (reply,) = self._model.generate([GenerateRequest(sent, decoding, seed)])
        if error := error_of(reply, "max_tokens"):
            raise _RowError(error)
        refused = is_refused(reply.finish_reason, reply.text, message.user)
        recorded.update(output=reply.text, refused=recorded.get("refused") or refused)
        recorded["empty"] |= not (refused or reply.text.strip())
        recorded["truncated"] |= reply.finish_reason == "length"
        return reply.text

    def logprobs(self, text: str, max_tokens: int | None = None, *, after: str = "") -> list[float]:
        """Ask how likely the model finds each token of a text. No chat template is applied.

        Args:
            text: The text to score.
            max_tokens: Score no more than this many of its tokens.
            after: Text that comes before it, and is read but not scored. A token that spans both
                is scored.

        Returns:
            Natural logarithms, one for each token. If nothing comes before the first token, not
            even a start token, that one has none.
        """
        if (tokenizer := self._prompter.tokenizer) is None:
            raise InputError("This suite scores tokens, which needs --backend torch or vllm.")
        ids, before = tokenizer.plain(after + text).ids, tokenizer.plain(after).ids if after else ()
        shared = (at for at, pair in enumerate(zip(ids, before, strict=False)) if len({*pair}) > 1)
        start = max(1, next(shared, len(before)))
        end = None if max_tokens is None else start + max_tokens
        with _stopping_the_run("The model", EvalrayError):
            score = self._scores.score(ScoreRequest(ids[:end], start))
        if score.error:
            raise _RowError(score.error)
        return list(score.logprobs)


class SimpleSuite(RunSettings, ModelSettings):
    """A suite of your own in one class. Declare `metrics`, and define `score`.

    The fields that you add are its settings, beside those of every run and model. Run it with
    `evalray run file.py:Class`, or give an instance to `evalray.run`.

    Attributes:
        metrics: What `score` returns. Each is averaged over the rows, and the first leads reports.
        inputs: The columns of the data that a row needs.
    """

    metrics: ClassVar[Sequence[Metric]] = ()
    inputs: ClassVar[Sequence[str]] = ("text",)

    prompt_style: PromptStyle = "auto"
    seed: Annotated[int, Flag("N")] = Field(default=0, description="The seed for sampling.")

    def rows(self) -> Iterable[Mapping[str, str | None]]:
        """Read the data. Override it for rows that are made in another way.

        Returns:
            For each row, an `id` of its own and a text for each of `inputs`.
        """
        if tuple(self.inputs) == ("text",):
            return map(asdict, data.read_documents(self.source))
        layout = tuple(data.TEXT if name == "text" else data.Field(name) for name in self.inputs)
        return ({"id": row.id, **row.values} for row in data.read_rows(self.source, [layout]))

    def prepare(self) -> None:
        """Load what `score` needs into attributes that begin with "_". Runs once in each worker."""

    @abstractmethod
    def score(self, row: Mapping[str, str], model: RowModel) -> Mapping[str, float | None]:
        """Measure one row. Several threads call this at once, and an exception fails the row.

        Args:
            row: Its `id`, and its text for each of `inputs`.
            model: The model under test.

        Returns:
            The value of each metric by name, or None where a metric does not apply to the row.
        """


class Declaration(BaseModel):
    """All that a reader of a `SimpleSuite`'s run needs to know of the suite."""

    model_config = ConfigDict(frozen=True)

    # As `evalray run` takes it. A report shows it, and nothing loads it.
    spec: str
    metrics: tuple[Metric, ...] = Field(min_length=1)
    inputs: tuple[str, ...] = Field(min_length=1)

    @classmethod
    def of(cls, kind: type[SimpleSuite]) -> Self:
        """Checks the user's class, too."""
        name, metrics = kind.__name__, kind.metrics
        _check_names(kind)
        is_listed = isinstance(metrics, list | tuple) and metrics
        if not (is_listed and all(isinstance(metric, Metric) for metric in metrics)):
            raise InputError(f"{name} needs a list of its metrics: metrics = [Metric(...), ...]")
        values = {"metrics": list(map(asdict, metrics)), "inputs": kind.inputs}
        try:
            declared = cls.model_validate({"spec": f"{home_of(kind)}:{name}", **values})
        except ValidationError as error:
            raise InputError(f"{name}.{explain(error, cls)}.") from None
        columns = [*declared.inputs, *(metric.name for metric in metrics)]
        for column in columns:
            if column in _TAKEN or columns.count(column) > 1 or not column.isidentifier():
                raise InputError(
                    f"{name} cannot call an input or a metric '{column}'. Give each a name of its "
                    "own, in letters, digits and underscores. These are taken: "
                    f"{', '.join(sorted(_TAKEN))}."
                )
        return declared

    @classmethod
    def stored_in(cls, manifest: Manifest) -> Self | None:
        if _DECLARED not in manifest.input:
            return None
        try:
            return cls.model_validate(manifest.input[_DECLARED])
        except ValidationError:
            raise InputError("The metrics in the run's manifest.json are damaged.") from None

    def readers(self, name: str) -> tuple[type, ...]:
        """The suite's `Analysis` and `Presentation`."""
        # Metrics are equal whatever their wording.
        wording = (text for one in self.metrics for text in (one.label, one.meaning))
        return _readers(name, self.metrics, self.inputs, *wording)


@cache
def _readers(
    name: str, declared: tuple[Metric, ...], inputs: tuple[str, ...], *wording: str
) -> tuple[type, ...]:
    """Cached, since runs share a report's tables if they share the class of their analysis."""

    class DeclaredAnalysis(Analysis):
        metrics = (*declared, REFUSED)
        headline = tuple(metric.name for metric in declared)

    class DeclaredPresentation(Presentation):
        title = name
        texts = (
            *(Text(column, column.replace("_", " ").capitalize(), "pane") for column in inputs),
            Text("output", "Output", "pane"),
            Text("sent", "Prompt as sent", "folded"),
        )

    return DeclaredAnalysis, DeclaredPresentation


def _check_names(kind: type[SimpleSuite]) -> None:
    """A helper called `parse`, or a setting called `offset`, would replace one of ours unseen."""
    check_hooks(kind, SimpleSuite)
    hooks = {"metrics", "inputs", "rows", "prepare", "score", "identity", "model_config"}
    ours = {*dir(SimpleSuite), *SimpleSuite.model_fields, "config", "json", "suite", "help"}
    ours -= {*hooks, "prompt_style", "seed", "model_post_init"}
    for own in (own for own in kind.__mro__ if own not in SimpleSuite.__mro__):
        for name in ours & {*vars(own), *vars(own).get("__annotations__", ())}:
            if not name.startswith("_"):
                raise InputError(f"Every suite has '{name}' already. Rename {own.__name__}.{name}.")


class ScoringSuite(Suite[SimpleSuite]):
    """Runs a `SimpleSuite`, which is its settings."""

    def __init__(self, settings: SimpleSuite) -> None:
        super().__init__(settings)
        self._declared = Declaration.of(type(settings))
        read = dict.fromkeys(("id", *settings.inputs), pa.string()) | {"row_hash": pa.int64()}
        metrics = {metric.name: pa.float64() for metric in settings.metrics}
        self.input_schema, self.schema = pa.schema(read), pa.schema(read | _RECORDED | metrics)
        self.groups = [_GROUP]

    def rows(self) -> Iterator[InputRow]:
        settings, ids = self.settings, set()
        hook = f"{type(settings).__name__}.rows()"
        with _stopping_the_run(hook, InputError):
            for row in chosen(settings.rows(), settings):
                if missing := {"id", *settings.inputs} - row.keys():
                    raise InputError(f"{hook} gave a row without '{min(missing)}'.")
                name, texts = str(row["id"]), {key: row[key] for key in settings.inputs}
                if name in ids:
                    raise InputError(f"{hook} gave the id '{name}' twice. Make the ids unique.")
                ids.add(name)
                texts = {key: None if text is None else str(text) for key, text in texts.items()}
                yield {"id": name, **texts, "row_hash": derive_seed(*texts.values())}
        if not ids:
            raise no_rows(settings)

    def prepare(self) -> dict[str, Any]:
        settings = self.settings
        note_unpinned(f"your code in {home_of(type(settings))}")
        self._spec = spec = ModelSpec.find(settings)
        style = spec.prompter().choose_style(settings.prompt_style)
        self._stage = _ScoringStage(settings, spec, style, self.schema)
        self.model_revision = spec.revision
        self.input[_DECLARED] = self._declared.model_dump(mode="json")
        own = ((name, value) for name, value in settings if name not in SimpleSuite.model_fields)
        # The columns too, since a notebook's class has no source to hash.
        code = [code_of(settings), self.schema.names]
        return {"model": spec.revision, "code": code, "files": files_named(own)}

    def stages(self) -> list[Stage]:
        return [self._stage]

    def reuse_rule(self) -> ReuseRule:
        if any(metric.compared == "within_a_run" for metric in self.settings.metrics):
            raise InputError("this suite has a metric that holds only within a run, as speeds do")
        if type(self.settings).prepare is not SimpleSuite.prepare:
            raise InputError("evalray cannot tell what your suite's prepare() loads")
        return ReuseRule(self.input_schema.names, self._spec)


class _ScoringStage(ModelStage):
    def __init__(self, own: SimpleSuite, spec: ModelSpec, style: Style, schema: pa.Schema) -> None:
        self._own, self._spec, self._style, self._schema = own, spec, style, schema

    def _load(self, worker: Worker) -> None:
        with _stopping_the_run(f"{type(self._own).__name__}.prepare()", InputError):
            self._own.prepare()
        self._load_model(self._spec, worker)
        self._scores = _Scores(self._model)
        self._threads = ThreadPoolExecutor(max(_THREADS, self._own.batch_size or 0))
        self._loaded.callback(self._threads.shutdown, wait=False, cancel_futures=True)

    def __call__(self, batch: pa.Table) -> pa.Table:
        samples = self._threads.map(self._sample, batch.to_pylist())
        return pa.Table.from_pylist(list(samples), self._schema)

    def _sample(self, row: dict[str, Any]) -> dict[str, Any]:
        seed = derive_seed(self._own.seed, row["id"])
        model = RowModel(self._model, self._scores, self._prompter, self._style, seed)
        texts = {name: row[name] for name in ("id", *self._own.inputs)}
        try:
            if missing := [name for name, text in texts.items() if text is None]:
                raise _RowError(f"The row has no {missing[0]}.")
            outcome: Mapping[str, Any] = self._checked(self._own.score(texts, model), row["id"])
        except EvalrayError:
            raise
        except Exception as error:
            outcome = {"error": str(error) if isinstance(error, _RowError) else describe(error)}
        self._progress(1.0)
        return {**row, "group": _GROUP, **model._recorded, **outcome}

    def _checked(self, scores: Any, row: str) -> dict[str, float | None]:
        hook, metrics = f"{type(self._own).__name__}.score()", self._own.metrics
        names = [metric.name for metric in metrics]
        if not isinstance(scores, Mapping) or set(scores) != set(names):
            unknown = (
                [key for key in scores if key not in names] if isinstance(scores, dict) else []
            )
            raise InputError(
                f"{hook} must return a dict with the keys {', '.join(names)}, and None where a "
                f"metric does not apply. For the row {row} it gave {scores!r:.80}."
                f"{''.join(did_you_mean(str(one), names) for one in unknown)}"
            )
        for metric in metrics:
            value = scores[metric.name]
            low = -math.inf if metric.minimum is None else metric.minimum
            high = math.inf if metric.maximum is None else metric.maximum
            is_number = np.isscalar(value) and not isinstance(value, str | bytes)
            if value is not None and not (
                is_number and math.isfinite(value) and low <= value <= high
            ):
                raise _RowError(
                    f"{hook} gave {value!r:.40} for {metric.name}, which takes a finite number "
                    f"from {low:g} to {high:g}."
                )
        return {name: None if value is None else float(value) for name, value in scores.items()}
