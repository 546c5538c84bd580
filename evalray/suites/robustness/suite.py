"""`evalray robustness`: classify each example, and its variants in every dimension and degree."""

import heapq
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evalray._util.terminal import format_count
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.suites.base import InputRow, Stage, Suite
from evalray.suites.reading import no_rows
from evalray.suites.robustness.dimensions import Dimension, DimensionSettings, find_dimension
from evalray.suites.robustness.labels import listed, map_labels
from evalray.suites.robustness.perturbing import Perturber
from evalray.suites.robustness.reading import Replay, first_texts, read_examples
from evalray.suites.robustness.reuse import RobustnessRule
from evalray.suites.robustness.saliency import GRADIENT_PASSES, MOST_WORDS
from evalray.suites.robustness.schema import CLEAN, ROW, SAMPLE, group_of, sample_id
from evalray.suites.robustness.settings import RobustnessSettings
from evalray.suites.robustness.stage import (
    TRIAL_CHARACTERS,
    TRIAL_EXAMPLES,
    ClassifyStage,
    PerturbStage,
)
from evalray.suites.robustness.validity import Validity
from evalray.suites.robustness.victims import PromptedVictim, Query, find_victim, query_of
from evalray.suites.settings import READING, READING_RULE

logger = logging.getLogger(__name__)

_MOST_LABELS = 10_000
_CORPUS_TEXTS = 30
# Roughly the words that a base-sized classifier reads in a minute, on CPUs and on a GPU.
_WORDS_A_MINUTE = (40_000, 1_000_000)
_PROMPT_COST = 10
# A guided attempt ranks its words about this often for each unit of degree.
_ROUNDS = {"malicious": 40, "general": 7}


class RobustnessSuite(Suite[RobustnessSettings]):
    input_schema = ROW
    schema = SAMPLE

    def __init__(self, settings: RobustnessSettings) -> None:
        self._replay = Replay(settings) if settings.replay else None
        super().__init__(self._replay.settings if self._replay else settings)
        # How many variants are distinct is known only once they are made.
        self.adds_samples = True
        self._labels: Counter[str] = Counter()
        self._words = 0
        self._trial: list[tuple[int, Query, str]] = []
        self._perturber: Perturber | None = None

    def rows(self) -> Iterator[InputRow]:
        settings, replay = self.settings, self._replay
        self.input = replay.facts if replay else {}
        for row in replay.rows() if replay else read_examples(settings, self.input):
            self._note(row)
            yield row
        if not self._labels:
            raise no_rows(settings)
        if not self._words:
            raise InputError(
                f"Every text read from {settings.data} is empty. "
                "Name the right column with --column text=NAME."
            )

    def prepare(self) -> dict[str, Any]:
        settings, read = self.settings, self.input
        made = {} if self._replay else self._find_dimensions()
        self._victim = victim = find_victim(
            settings, self._labels, read["first_class"], read["pairs"]
        )
        self._class_of = map_labels(
            self._labels, victim.classes, settings.label_map, read["first_class"]
        )
        self.model_revision = victim.revision
        self.groups = [CLEAN]
        self.groups += [group_of(name, d) for name in read["dimensions"] for d in settings.degrees]
        self.samples_per_row = len(self.groups)
        read |= {
            "examples": self._labels.total(),
            "victim": victim.kind,
            "classes": list(victim.classes),
            "class_of_label": self._class_of,
        }
        if isinstance(victim, PromptedVictim):
            read["prompt"] = victim.example.text
        if self._perturber:
            self._tell_the_size()
        # By name too, so that `compare` can say how two runs' variants were made differently.
        options = settings.model_dump(mode="json", include=set(DimensionSettings.model_fields))
        for dimension in self._perturber.dimensions if self._perturber else ():
            # `--dimension synonym:synonym_lm=...` wins over the flag.
            if dimension.name == "synonym":
                options["synonym_lm"] = dimension.options.synonym_lm
        if options["synonym_lm"] == "none":
            # As in a run from before this setting, so that its replay can be compared with it.
            del options["synonym_lm"]
        labelled = {"class_of_label": self._class_of, READING: READING_RULE}
        return {**options, **made, **victim.identity(), **labelled}

    def stages(self) -> list[Stage]:
        settings, perturber = self.settings, self._perturber
        drawn = [] if settings.no_chance_check else sorted(self._trial)
        given = (self._victim, self._class_of, settings, [one[1:] for one in drawn])
        if perturber and settings.mode == "rule":
            return [PerturbStage(perturber), ClassifyStage(*given)]
        return [ClassifyStage(*given, perturber)]

    def reuse_rule(self) -> RobustnessRule:
        if self._replay:
            raise InputError("--replay takes its variants from another run already")
        if not (model := self._victim.model):
            raise InputError("evalray cannot tell which weights your function loads")
        return RobustnessRule(model, self.settings.mode)

    def sample_keys(self, row: InputRow) -> list[tuple[str, str]]:
        return [(sample_id(row["id"], group), group) for group in self.groups]

    def planned(self, samples: pa.Table) -> pa.Table:
        return samples.filter(pc.equal(samples["number"], 0))

    def count_tokens(self, row: InputRow) -> tuple[int, int] | None:
        """As if every attempt gave a new variant, as long as its original."""
        query = query_of(row["text"], row["other_text"], self.settings.side)
        saved = row["variants"]
        queries = 1 + len(saved) if saved else self._queries(len(row["text"].split()))
        tokens = self._count(query)
        return (round(tokens * queries), 0) if tokens else None

    def known_columns(self, row: InputRow, sample_id: str) -> InputRow:
        label = self._class_of[row["data_label"]]
        return {**row, "example": row["id"], "number": 0, "label": label}

    def rows_per_shard(self, accelerated: bool) -> int:
        words = self._words / self._labels.total() + 2
        cost = _PROMPT_COST if isinstance(self._victim, PromptedVictim) else 1
        return max(1, int(_WORDS_A_MINUTE[accelerated] / (cost * words * self._queries(words))))

    @cached_property
    def _count(self) -> Callable[[Query], int]:
        return self._victim.token_counter()

    def _queries(self, words: float) -> float:
        """A rough count for one example."""
        settings = self.settings
        ranking = {"rule": 0, "gradient": GRADIENT_PASSES}.get(
            settings.mode, min(words, MOST_WORDS)
        )
        an_attempt = (
            1 + (0 if self._replay else ranking * _ROUNDS[setting] * degree)
            for setting in self.input["dimensions"].values()
            for degree in settings.degrees
        )
        return 1 + settings.aug_num * sum(an_attempt)

    def _tell_the_size(self) -> None:
        """The plan and the progress bar count only one sample for each example and group."""
        examples = self._labels.total()
        logger.info(
            "%s, with %s at each dimension and degree: roughly %s queries, if none repeats.",
            format_count(examples, "example"),
            format_count(self.settings.aug_num, "attempt"),
            f"{examples * self._queries(self._words / examples):,.0f}",
        )

    def _note(self, row: InputRow) -> None:
        self._labels[row["data_label"]] += 1
        if len(self._labels) > _MOST_LABELS:
            raise InputError(
                f"{self.settings.data} has over {_MOST_LABELS:,} different labels, such as "
                f"{listed(list(self._labels)[:3])}. Name the right column with --column label=NAME."
            )
        self._words += len(row["text"].split())
        # From all over the data, which may be sorted by label.
        query = query_of(row["text"], row["other_text"], self.settings.side)
        short = tuple(text[:TRIAL_CHARACTERS] for text in query)
        keep = heapq.heappush if len(self._trial) < TRIAL_EXAMPLES else heapq.heappushpop
        keep(self._trial, (derive_seed("chance", row["id"]), short, row["data_label"]))

    def _find_dimensions(self) -> dict[str, Any]:
        settings = self.settings
        # Whichever rows are chosen, so that an example's variants are the same in every run.
        corpus = first_texts(settings.source, _CORPUS_TEXTS)
        dimensions: dict[str, Dimension] = {}
        for spec in settings.dimension if settings.degrees else ():
            dimension = find_dimension(spec, settings.setting, settings, corpus)
            if dimension.name in (*dimensions, CLEAN):
                raise InputError(
                    f"--dimension {spec} has the name '{dimension.name}', which another group "
                    "has. Rename the class."
                )
            dimensions[dimension.name] = dimension
        validity = Validity(settings)
        if dimensions:
            self._perturber = Perturber(list(dimensions.values()), validity, settings)
        self.input["dimensions"] = {name: one.setting for name, one in dimensions.items()}
        self.input["measures"] = list(validity.columns)
        identities = {f"dimension_{name}": one.identity for name, one in dimensions.items()}
        return {**identities, "validity": validity.identity}
