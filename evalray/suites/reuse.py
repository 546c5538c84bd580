"""What must be the same for `--reuse` to take a suite's samples from an earlier run."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import pyarrow as pa

from evalray.methods import METHODS, Method, parts_of, split_methods
from evalray.models.backends import ModelSpec
from evalray.runs.manifest import MATCHING, RETRIEVAL, Manifest

Cells = Mapping[str, Any]
# The column that tells a stage which of a row's groups are left to compute.
GROUPS_LEFT = "__groups_left"
# The column that gives it, as JSON, the `shared` columns of a row that is taken in part.
SHARED = "__shared"
# The keys, in a run's identity, of the protected text.
PROTECTED = ("blocklist", "protected_text", "allow")


def is_left(row: Cells, group: str) -> bool:
    """Whether a stage must compute the row in this group. If not, an earlier run has."""
    return GROUPS_LEFT not in row or group in row[GROUPS_LEFT]


def without(values: Cells, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


class ReuseRule:
    """Takes a row's samples if the row is the same, and the two runs differ only in their rows.

    Whatever a subclass does not strike from `basis` must be equal, so a new setting is safe.

    Args:
        columns: The columns of `Suite.known_columns` that together pin down a row's content.
        model: The model whose back end and precision the run records.

    Attributes:
        by_group: Whether the first stage heeds `is_left`. If not, a row is taken whole or not at
            all.
        shared: The columns that the stage makes once for all of a row's groups.
        outputs: The columns of the first stage's result, if the later stages can measure it again.
    """

    by_group = False
    shared: Sequence[str] = ()
    outputs: ClassVar[pa.Schema | None] = None

    def __init__(self, columns: Sequence[str], model: ModelSpec | None = None) -> None:
        self.columns, self.model = columns, model

    def group_identity(self, manifest: Manifest, group: str) -> Any:
        """What the group stands for, however it is spelt."""
        return group

    def basis(self, manifest: Manifest, group: str, task: str | None) -> dict[str, Any]:
        """All else that decides a run's samples of a task, for one of today's groups."""
        # The precision that `auto` came to is compared in place of the setting.
        ignored = ("data", "limit", "offset", *(["dtype"] if self.model else []))
        return without(manifest.identity, *ignored)

    def measuring(self, manifest: Manifest) -> dict[str, Any]:
        """What decides only how `outputs` are measured."""
        return {}

    def row_of(self, sample: Cells) -> Hashable:
        """What the planned samples of one input row share."""
        return str(sample["id"])

    def prompt(self, row: Cells, group: str) -> str | None:
        """The `prompt` of the row's first sample, where `basis` does not settle it."""
        raise NotImplementedError

    def is_timed(self, row: Cells) -> bool:
        """A timing holds only for the run in which it was made."""
        return False

    def renewed(self, row: Cells, sample: Cells) -> Cells:
        """The sample, with any columns that follow from today's row and need no model."""
        return sample

    @property
    def checks_prompt(self) -> bool:
        return type(self).prompt is not ReuseRule.prompt


class MethodRule(ReuseRule):
    """For a suite whose groups are takedown methods."""

    by_group = True

    def __init__(
        self, columns: Sequence[str], model: ModelSpec, methods: Mapping[str, Method]
    ) -> None:
        super().__init__(columns, model)
        self._methods = methods

    def group_identity(self, manifest: Manifest, group: str) -> Any:
        # Two classes in one file have the same code, and may have the same settings.
        name = "+".join(METHODS.split(one)[0].rpartition(":")[2] for one in split_methods(group))
        return [name, dict(manifest.identity["method"])[group]]

    def basis(self, manifest: Manifest, group: str, task: str | None) -> dict[str, Any]:
        method, ignored = self._methods[group], ["method"]
        retrieves = self._retrieves(method)
        if not retrieves:
            ignored += ["encoder", RETRIEVAL]
        # Otherwise a method can get at the protected text only in `prepare`.
        if not retrieves and all(type(one).prepare is Method.prepare for one in parts_of(method)):
            ignored += [*PROTECTED, MATCHING]
        return without(super().basis(manifest, group, task), *ignored)

    def _retrieves(self, method: Method) -> bool:
        return method.needs_protected_text
