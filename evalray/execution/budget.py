"""`--max-total-tokens`: beginning only the shards that the rest of a budget is sure to cover."""

from collections.abc import Iterator
from typing import Any

import pyarrow.compute as pc

from evalray.errors import EvalrayError
from evalray.execution.reuse import Blocks
from evalray.execution.shards import Shards
from evalray.runs import RunWriter
from evalray.suites.base import Suite


def passes(suite: Suite[Any], shards: Shards, writer: RunWriter) -> Iterator[Blocks]:
    """The shards to compute, a lot at a time. The caller computes each lot before the next.

    Stopping shards that have begun would throw away replies that were paid for. Replies are often
    shorter than they may be, so a lot leaves room for another.
    """
    waiting, budget, folder = list(shards.pending), suite.token_budget, writer.folder
    if budget is None:
        left = writer.manifest.samples - shards.saved_samples
        yield Blocks(waiting, left, shards.fetch, shards.commit)
        return
    while waiting:
        saved = (folder.read_shard(shard, ["tokens"]) for shard in folder.saved_shards())
        spent = most = sum(pc.sum(table["tokens"]).as_py() or 0 for table in saved)
        count = samples = 0
        for shard in waiting:
            rows = shards.fetch(shard).to_pylist()
            most += sum(sum(suite.count_tokens(row) or ()) for row in rows)
            if most > budget:
                break
            count, samples = count + 1, samples + sum(len(suite.sample_keys(one)) for one in rows)
        if not count:
            raise EvalrayError(
                f"Stopped by --max-total-tokens {budget:,}. The run has used {spent:,} tokens on "
                f"{shards.saved_samples:,} of {writer.manifest.samples:,} samples, which are saved "
                f"in '{folder.path}', and the next could take it to {most:,}. To go on, run the "
                "command again with a larger budget, or with none."
            )
        yield Blocks(waiting[:count], samples, shards.fetch, shards.commit)
        del waiting[:count]
