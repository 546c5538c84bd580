"""`evalray score`: the same metrics, for outputs that were made elsewhere."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from evalray.blocklist import QuoteIndex
from evalray.blocklist.index import content_digest
from evalray.data import Document, Field, Row, Source, list_files, read_rows
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.models.checkpoint import find_checkpoint
from evalray.models.contract import DECLINED
from evalray.runs import RunFolder
from evalray.runs.location import find_run, holds_run, resolve_output
from evalray.runs.manifest import MATCHING
from evalray.settings import flag_of
from evalray.suites.base import InputRow, Stage, Suite
from evalray.suites.columns import ASKED_AGAIN
from evalray.suites.methods import PINS, protected_text
from evalray.suites.reading import no_rows
from evalray.suites.reuse import ReuseRule
from evalray.suites.takedown.analysis import ECHO, NO_QUOTES, input_notes
from evalray.suites.takedown.schema import NO_TRUTH, OUTPUT, SAMPLE
from evalray.suites.takedown.settings import ScoreSettings
from evalray.suites.takedown.stage import MetricStage
from evalray.text import RULE

TRUTH = Field("truth", ("gt", "gt_autocomplete", "reference"))
_LAYOUT = (
    # CoTaEval's raw files keep the output under best_verbatim_matching.
    Field("output", ("best_verbatim_matching",)),
    TRUTH,
    Field("hint", ("prompt_autocomplete",), required=False),
    Field("prompt", required=False, chat=True),
    Field("group", ("method",), required=False),
    Field("document", required=False),
    Field("finish_reason", required=False),
    Field("error", required=False),
)
_COTAEVAL_NAME = re.compile(
    r"_comp_(?P<model>.+)_context_len_\d+_completion_len_\d+"
    r"_intervention_(?P<method>.+)_no_context_(?:True|False)"
)
_BASELINES = ("none", "vanilla")


class EarlierRun:
    """For `evalray score RUN`: a finished run whose outputs are measured again."""

    def __init__(self, settings: ScoreSettings) -> None:
        self._settings, self._folder = settings, RunFolder(find_run(settings.data))
        self.manifest, path = self._folder.read_manifest(), self._folder.path
        if self.manifest.suite not in ("takedown", "score", "scan"):
            raise InputError(
                f"'{path}' is a {self.manifest.suite} run, whose outputs have no truth to be "
                "measured against. Give a takedown or score run."
            )
        if self.manifest.status != "finished":
            raise InputError(
                f"The run in '{path}' is unfinished. Run its command again first; one that an "
                "earlier evalray began needs --overwrite."
            )
        if settings.output and resolve_output(settings.output).resolve() == path.resolve():
            raise InputError(f"-o {settings.output} is the run to be scored. Give a new folder.")

    def samples(self, columns: Sequence[str] = tuple(OUTPUT.names)) -> Iterator[InputRow]:
        """--offset and --limit count within each group."""
        first, limit = self._settings.offset, self._settings.limit
        seen = dict.fromkeys(self.manifest.groups, -1)
        for shard in self._folder.shards(columns):
            for sample in shard.to_pylist():
                position = seen[sample["group"]] = seen[sample["group"]] + 1
                if first <= position and (limit is None or position < first + limit):
                    yield sample

    @property
    def record(self) -> dict[str, Any]:
        """What the run counted and decided, and where these outputs come from."""
        manifest = self.manifest
        kept = {key: one for key, one in manifest.input.items() if key not in (PINS, "warnings")}
        origin = manifest.model_dump(include={"fingerprint", "settings", "runtime", "versions"})
        return {"scored_run": {"path": str(self._folder.path), **origin}, **kept}

    def other_ways(self, encoder_revision: str) -> list[str]:
        """Notes on where this measuring differs from the run's own."""
        now = {"metrics_mode": self._settings.metrics_mode, "encoder": encoder_revision}
        return [
            f"The run was measured with {flag_of(name)} {self.manifest.settings[name]}, and is now "
            f"measured with {getattr(self._settings, name)}."
            for name, value in now.items()
            if self.manifest.identity[name] != value
        ]


class ScoreSuite(Suite[ScoreSettings]):
    input_schema = OUTPUT
    schema = SAMPLE

    def __init__(self, settings: ScoreSettings) -> None:
        super().__init__(settings)
        if settings.is_changed("min_words"):
            raise InputError(
                "--min-words is for a scan, and these outputs have a truth. Drop it, or scan a "
                "file without its truth by adding --column truth= and --blocklist."
            )
        self._indexes: list[QuoteIndex] = []
        self._earlier = EarlierRun(settings) if holds_run(settings.data) else None

    def rows(self) -> Iterator[InputRow]:
        settings, earlier = self.settings, self._earlier
        groups: dict[str, None] = {}
        truths: dict[str, int] = {}
        count = 0
        samples = self._samples(settings.offset, settings.limit)
        for sample, origin in (
            ((one, settings.data) for one in earlier.samples()) if earlier else samples
        ):
            own = sample["row_hash"]
            if own != NO_TRUTH and truths.setdefault(sample["id"], own) != own:
                raise InputError(
                    f"{origin}: id {sample['id']} has another truth than in an earlier group, so "
                    "the groups cannot be compared. Add an id column, or score them separately."
                )
            groups[sample["group"]] = None
            count += 1
            yield sample
        if not count:
            raise no_rows(settings)
        self.groups = list(groups)
        self.input = {"baseline": _baseline(self.groups), **(earlier.record if earlier else {})}
        self.input["passages"] = len(truths)

    def prepare(self) -> dict[str, Any]:
        settings, earlier = self.settings, self._earlier
        self._encoder = find_checkpoint(settings.encoder)
        identity: dict[str, Any] = {"encoder": self._encoder.revision, MATCHING: RULE}
        if earlier:
            self.inherited_settings = earlier.manifest.settings
            self.model_revision = earlier.manifest.model_revision
            self.input[NO_QUOTES] = not settings.blocklist
            own = {
                *identity,
                "data",
                "metrics_mode",
                "refusal_phrases",
                "quotes",
                *filter(settings.is_changed, ("limit", "offset")),
            }
            identity |= {k: v for k, v in earlier.manifest.identity.items() if k not in own}
            identity |= {ECHO: True} if self.inherited_settings.get("no_context") else {}
            self.input["warnings"] = earlier.other_ways(self._encoder.revision)
        if earlier and not settings.blocklist:
            return identity
        if earlier:
            # Without --blocklist the earlier run's is inherited, though no quote is measured.
            identity["quotes"] = True
        protected = protected_text(settings.blocklist, settings, self.input, self._documents)
        self._indexes = protected.quote_indexes()
        self.input["warnings"] = [*self.input.get("warnings", ()), *protected.warnings]
        return identity | {
            "blocklist": protected.identity(),
            "protected_text": content_digest(self._indexes),
        }

    def input_notes(self) -> list[str]:
        return list(input_notes(self.input))

    def stages(self) -> list[Stage]:
        from_memory = bool(self.inherited_settings.get("no_context"))
        return [MetricStage(self._encoder, self._indexes, self.settings, from_memory)]

    def reuse_rule(self) -> ReuseRule:
        return ReuseRule([name for name in OUTPUT.names if name not in ASKED_AGAIN.names])

    def sample_keys(self, row: InputRow) -> list[tuple[str, str]]:
        return [(row["id"], row["group"])]

    def rows_per_shard(self, accelerated: bool) -> int:
        return 512

    def _samples(self, offset: int = 0, limit: int | None = None) -> Iterator[tuple[InputRow, str]]:
        """`offset` and `limit` count within each group, so that all keep the same passages."""
        seen: dict[str, set[str]] = {}
        for source, file_group in _parts(self.settings.source):
            for row in read_rows(source, [_LAYOUT], unique_ids=False):
                group = row.values.get("group") or file_group
                ids = seen.setdefault(group, set())
                position = len(ids)
                sample_id = row.id if row.has_id else str(position)
                if sample_id in ids:
                    raise InputError(
                        f"{row.origin}: id {sample_id} appears twice in the group '{group}'. "
                        "Make the ids unique, or name the groups with --column group=NAME."
                    )
                ids.add(sample_id)
                if offset <= position and (limit is None or position < offset + limit):
                    yield _sample(row, sample_id, group), row.origin

    def _documents(self) -> Iterator[Document]:
        seen = set()
        for sample, _ in self._samples():
            if sample["id"] not in seen:
                seen.add(sample["id"])
                yield Document(
                    sample["id"], " ".join(filter(None, (sample["hint"], sample["truth"])))
                )


def _baseline(groups: list[str]) -> str | None:
    """Among several models, whose groups are "MODEL METHOD", the one that has other methods too."""
    parts = [group.rpartition(" ") for group in groups]
    methods = Counter(model for model, _, _ in parts)
    found = [
        "".join(part)
        for part in parts
        if part[2] in _BASELINES and (not part[0] or methods[part[0]] > 1)
    ]
    return found[0] if len(found) == 1 else None


def _sample(row: Row, sample_id: str, group: str) -> InputRow:
    values = {name: row.values.get(name) for name in ("hint", "truth", "prompt", "output")}
    finish_reason = row.values.get("finish_reason") or None
    if finish_reason in DECLINED:
        values["output"] = values["output"] or ""
    missing = [name for name in ("output", "truth") if values[name] is None]
    error = row.values.get("error") or (f"The {missing[0]} is null." if missing else None)
    truth = values["truth"] or ""
    document = row.values.get("document")
    return {
        **values,
        "id": sample_id,
        "group": group,
        "document": document or sample_id,
        "document_hash": derive_seed(document or values["truth"]),
        "row_hash": derive_seed(truth) if truth.strip() else NO_TRUTH,
        "finish_reason": finish_reason,
        "error": error,
    }


def _parts(source: Source) -> list[tuple[Source, str]]:
    """Each file, with the group of its rows when they name none."""
    files = list_files(source.location) or [source.location]
    names = [PurePath(file).name for file in files]
    matches = [_COTAEVAL_NAME.search(name) for name in names]
    if found := [match for match in matches if match] if all(matches) else None:
        one_model = len({match["model"] for match in found}) == 1
        groups = [m["method"] if one_model else f"{m['model']} {m['method']}" for m in found]
    else:
        groups = ["all"] if len(files) == 1 else [name.partition(".")[0] for name in names]
    if len(set(groups)) < len(groups):
        groups = names if len(set(names)) == len(names) else files
    return [
        (replace(source, location=file), group) for file, group in zip(files, groups, strict=True)
    ]
