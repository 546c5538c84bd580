"""The machines that a run may use: those that are up, and those that an autoscaler can add."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from evalray._util.terminal import format_count


@dataclass(frozen=True)
class Node:
    """A live node under its id, or `count` nodes of a type that can be added, under its name."""

    name: str
    cpus: int
    gpus: int
    accelerators: frozenset[str] = frozenset()
    count: int = 1

    def worker_capacity(self, gpus: float, accelerator: str | None = None) -> int:
        """Workers that fit. One spans no nodes, and a fraction spans no GPUs."""
        if accelerator and accelerator not in self.accelerators:
            return 0
        return self.count * (self.gpus // int(gpus) if gpus >= 1 else self.gpus * per_gpu(gpus))

    def __str__(self) -> str:
        kinds = "".join(f" {kind}" for kind in sorted(self.accelerators))
        cpus = format_count(self.cpus, "CPU")
        return f"{cpus} and {format_count(self.gpus, 'GPU', kinds)}" if self.gpus else cpus


@dataclass(frozen=True)
class Hardware:
    """The nodes that are up, and those that an autoscaler can add."""

    live: Sequence[Node]
    addable: Sequence[Node] = ()
    is_cluster: bool = True
    # Nodes may come, and nothing says of what kind.
    node_types_unknown: bool = False

    @classmethod
    def of_machine(cls, cpus: int, gpus: int = 0) -> Self:
        return cls([Node("", cpus, gpus)], is_cluster=False)

    @property
    def cpus(self) -> int:
        return sum(node.cpus for node in self.live)

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.live)

    @property
    def max_gpus(self) -> int:
        return sum(node.gpus * node.count for node in self.possible)

    @property
    def possible(self) -> list[Node]:
        nodes = (*self.live, *self.addable)
        return [node for node in nodes if node.count and node.cpus + node.gpus]

    @property
    def can_grow(self) -> bool:
        return self.node_types_unknown or any(node.count for node in self.addable)

    def worker_capacity(self, gpus: float, accelerator: str | None = None) -> tuple[int, int]:
        """Actors with this many GPUs, all on one node, that fit now and at most."""
        now, most = (
            sum(node.worker_capacity(gpus, accelerator) for node in nodes)
            for nodes in (self.live, self.possible)
        )
        return now, most

    def __str__(self) -> str:
        if not self.is_cluster:
            return f"this machine, with {self.live[0]}"
        working = [node for node in self.live if node.cpus or node.gpus]
        now = f"{format_count(len(working), 'working node')}"
        if working:
            kinds = frozenset().union(*(node.accelerators for node in working))
            now += f" ({Node('', self.cpus, self.gpus, kinds)} in all)"
        addable = [f"{node.count} of '{node.name}' ({node})" for node in self.addable if node.count]
        more = f", which can add {' and '.join(addable)}" if addable else ""
        return f"a cluster of {now}{', which may grow' if self.node_types_unknown else more}"


def per_gpu(fraction: float) -> int:
    # Ray counts in ten-thousandths.
    return 10_000 // max(1, int(fraction * 10_000))
