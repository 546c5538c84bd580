"""The machines that a run may use: those that are up, and those that an autoscaler can add."""

from collections.abc import Sequence
from dataclasses import dataclass

from evalray._util.terminal import format_count


@dataclass(frozen=True)
class Node:
    """A live node under its id, or `count` nodes of a type that can be added, under its name."""

    name: str
    cpus: int
    gpus: int
    accelerators: frozenset[str] = frozenset()
    count: int = 1

    def seats(self, gpus: float, accelerator: str | None = None) -> int:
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
    """What each node has now, and the GPUs that an autoscaler could grow the whole to."""

    node_cpus: tuple[int, ...]
    node_gpus: tuple[int, ...]
    most_gpus: int
    is_cluster: bool = False
    # The same in detail, where a cluster tells it.
    nodes: tuple[Node, ...] = ()
    addable: tuple[Node, ...] = ()
    # Nodes may come, and nothing says of what kind.
    open_ended: bool = False

    @classmethod
    def of_cluster(
        cls, nodes: Sequence[Node], addable: Sequence[Node] = (), open_ended: bool = False
    ) -> "Hardware":
        cpus, gpus = tuple(node.cpus for node in nodes), tuple(node.gpus for node in nodes)
        most_gpus = sum(gpus) + sum(node.gpus * node.count for node in addable)
        return cls(cpus, gpus, most_gpus, True, tuple(nodes), tuple(addable), open_ended)

    @property
    def cpus(self) -> int:
        return sum(self.node_cpus)

    @property
    def live(self) -> tuple[Node, ...]:
        sizes = zip(self.node_cpus, self.node_gpus, strict=True)
        return self.nodes or tuple(Node("", cpus, gpus) for cpus, gpus in sizes)

    @property
    def possible(self) -> tuple[Node, ...]:
        further = self.most_gpus - sum(self.node_gpus)
        addable = self.addable or (Node("", 0, further),)
        return tuple(
            node for node in (*self.live, *addable) if node.count and node.cpus + node.gpus
        )

    @property
    def can_grow(self) -> bool:
        further = any(node.count for node in self.addable) or self.most_gpus > sum(self.node_gpus)
        return self.open_ended or further

    def seats(self, gpus: float, accelerator: str | None = None) -> tuple[int, int]:
        """Actors with this many GPUs, all on one node, that fit now and at most."""
        now, most = (
            sum(node.seats(gpus, accelerator) for node in nodes)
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
            now += f" ({Node('', self.cpus, sum(self.node_gpus), kinds)} in all)"
        addable = [f"{node.count} of '{node.name}' ({node})" for node in self.addable if node.count]
        more = f", which can add {' and '.join(addable)}" if addable else ""
        return f"a cluster of {now}{', which may grow' if self.open_ended else more}"


def per_gpu(fraction: float) -> int:
    # Ray counts in ten-thousandths.
    return 10_000 // max(1, int(fraction * 10_000))
