"""What --dry-run shows: the size of a run and its plan, before anything loads."""

from dataclasses import dataclass
from typing import Any

from evalray._util.terminal import format_count
from evalray.execution.shards import StagedInput
from evalray.suites.base import Suite


@dataclass(frozen=True)
class TokenCounts:
    prompt: int
    most_output: int
    # Counted on rows spread evenly over the input, and scaled up.
    estimated: bool


@dataclass(frozen=True)
class Preview:
    suite: str
    rows: int
    samples: int
    groups: list[str]
    shards: int
    # None where the suite runs no model, or a server keeps the tokenizer.
    tokens: TokenCounts | None
    plan: str
    output: str
    saved_shards: int
    notes: list[str]
    # The most that the model is asked, where a sample may take several turns.
    requests: int | None = None

    def __str__(self) -> str:
        size = f"{format_count(self.samples, 'sample')} in {format_count(self.shards, 'shard')}"
        tokens = "not counted, with no tokenizer here"
        if own := self.tokens:
            about = "about " if own.estimated else "up to " if self.requests else ""
            tokens = f"{about}{own.prompt:,} in prompts, and up to {own.most_output:,} generated"
        if self.requests:
            tokens += f", in at most {format_count(self.requests, 'request')}"
        saved = (
            f", where {self.saved_shards:,} of the shards are saved" if self.saved_shards else ""
        )
        lines = {
            "Rows": f"{self.rows:,}, which make {size}",
            "Groups": ", ".join(self.groups),
            "Tokens": tokens,
            "Plan": self.plan,
            "Output": f"{self.output}{saved}",
        }
        table = "".join(f"\n  {name:<8}{text}" for name, text in lines.items())
        table += "".join(f"\nNote: {note}" for note in self.notes)
        return f"Dry run of {self.suite}: no weights were loaded, and no run was written.{table}"


def count_tokens(suite: Suite[Any], staged: StagedInput) -> TokenCounts | None:
    some = min(staged.rows, suite.rows_to_count)
    rows = (staged.shard(at * staged.rows // some, 1).to_pylist()[0] for at in range(some))
    counts = list(filter(None, map(suite.count_tokens, rows)))
    if not counts:
        return None
    prompt, output = (
        round(sum(column) * staged.rows / some) for column in zip(*counts, strict=True)
    )
    return TokenCounts(prompt, output, estimated=some < staged.rows)
