"""Which blocks a worker was computing when it died. Nothing here knows of Ray."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from evalray._util.terminal import format_count
from evalray.errors import EvalrayError

# Nodes go for reasons of their own, so only several losses make a block a suspect.
_LOSSES_TO_SUSPECT = 3
# Deaths of one worker in a row that end the run.
_WHILE_LOADING, _BEFORE_ANY_ROW, _AFTER_SOME_ROWS = 3, 6, 24
ADVICE = (
    "The usual cause is too little memory: lower --batch-size or --workers, or see the cause with "
    "--executor inline."
)


@dataclass
class _Worker:
    stage: int
    node: str
    host: str
    deaths: int
    is_loaded: bool = False
    is_lost: bool = False
    computing: set[int] = field(default_factory=set)


class Attempts:
    """The record of one pass. A block that a worker dies on becomes a suspect, and is skipped."""

    def __init__(
        self,
        roles: Sequence[str],
        is_proven: bool,
        one_at_a_time: bool,
        warn: Callable[[str], None],
    ) -> None:
        # Such a pass may hold nothing but deadly rows, and ends by itself.
        self._expects_deaths = is_proven and one_at_a_time
        self._roles, self._warn = roles, warn
        self._proven = set(range(len(roles)) if is_proven else ())
        self._workers: dict[str, _Worker] = {}
        self._losses: Counter[int] = Counter()
        # The stage at which each block was being computed when its worker died.
        self.suspects: dict[int, int] = {}

    def started(self, worker: str, stage: int, node: str, host: str) -> None:
        """A worker that is known already has died, and keeps its name in a new process."""
        earlier = self._workers.get(worker)
        deaths = 0 if earlier is None else earlier.deaths + (not earlier.is_lost)
        self._workers[worker] = _Worker(stage, node, host, deaths)
        if earlier is None or earlier.is_lost:
            return
        self.suspects |= dict.fromkeys(earlier.computing, stage)
        who = f"A {self._roles[stage]} worker on {earlier.host}"
        if not earlier.is_loaded and deaths >= _WHILE_LOADING:
            raise EvalrayError(f"{who} keeps dying while it loads. {ADVICE}")
        if self._expects_deaths and earlier.computing:
            self._workers[worker].deaths = 0
        elif deaths >= (_AFTER_SOME_ROWS if stage in self._proven else _BEFORE_ANY_ROW):
            raise EvalrayError(f"{who} keeps dying, whichever rows it gets. {ADVICE}")
        later = f" Its {format_count(len(earlier.computing), 'shard')} will be computed last."
        self._warn(f"{who} died.{later if earlier.computing else ''}")

    def loaded(self, worker: str) -> None:
        self._workers[worker].is_loaded = True

    def begin(self, worker: str, block: int) -> bool:
        """Whether to compute the block now."""
        if block not in self.suspects:
            self._workers[worker].computing.add(block)
        return block not in self.suspects

    def end(self, worker: str, block: int) -> None:
        own = self._workers[worker]
        own.computing.discard(block)
        own.deaths = 0
        self._proven.add(own.stage)

    def notice_losses(self, live_nodes: Collection[str]) -> None:
        for own in self._workers.values():
            if own.node in live_nodes or own.is_lost:
                continue
            self._warn(f"A {self._roles[own.stage]} worker was lost with the node {own.host}.")
            self._losses.update(own.computing)
            for block in own.computing:
                if self._losses[block] >= _LOSSES_TO_SUSPECT:
                    self.suspects[block] = own.stage
            own.is_lost, own.computing = True, set()

    def live_workers(self) -> Counter[int]:
        """How many each stage has."""
        return Counter(own.stage for own in self._workers.values() if not own.is_lost)

    def is_idle(self, stage: int) -> bool:
        """Whether the stage has workers that are ready, and none of them is computing."""
        ready = [
            own
            for own in self._workers.values()
            if own.stage == stage and own.is_loaded and not own.is_lost
        ]
        return bool(ready) and not any(own.computing for own in ready)
