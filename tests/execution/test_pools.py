import time

import pyarrow as pa
import pytest

from evalray import ScoreSettings
from evalray.execution.executor import Work, open_executor
from evalray.suites.base import Stage


@pytest.mark.cluster
def test_a_quick_stage_does_not_run_far_ahead_of_a_slow_one():
    class Sleep(Stage):
        def __init__(self, seconds):
            self.seconds = seconds

        def load(self, worker):
            return {}

        def __call__(self, batch):
            time.sleep(self.seconds)
            return batch

    saved, unsaved = [], []

    def fetch(shard):
        unsaved.append(len(unsaved) + 1 - len(saved))
        return pa.table({"row": [shard]})

    def commit(shard, samples):
        saved.append((shard, samples["row"].to_pylist()))

    work = Work([Sleep(0), Sleep(0.1)], range(30), fetch, commit, lambda _: None, lambda _: None)
    with open_executor(ScoreSettings(data="unused", metric_workers=1)) as executor:
        executor.run(work)

    assert sorted(saved) == [(shard, [shard]) for shard in range(30)]
    assert max(unsaved) <= 5
