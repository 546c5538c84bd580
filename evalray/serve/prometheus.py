"""Prometheus metrics. Each series carries the name of its replica."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest

from evalray.blocklist.live import Status

# Metric families as plain data, which replicas hand to one another.
Snapshot = list[dict[str, Any]]

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class ReplicaMetrics:
    def __init__(self, replica: str, blocklist: Callable[[], Status]) -> None:
        self._replica, self._registry = replica, CollectorRegistry()
        own: dict[str, Any] = {"namespace": "evalray", "registry": self._registry}
        self._requests = Counter("requests", "HTTP requests.", ["route", "status"], **own)
        self.replies = Counter("replies", "Replies, by how they ended.", ["model", "end"], **own)
        self.actions = Counter("guard", "Replies, by the method's act.", ["model", "action"], **own)
        self.tokens = Counter("tokens", "Prompt and completion tokens.", ["model", "kind"], **own)
        self.open_replies = Gauge("open_replies", "Replies running or waiting.", **own)
        self.first_token = Histogram(
            "first_token_seconds", "Time to first token.", ["model"], buckets=_SECONDS, **own
        )
        self.duration = Histogram(
            "reply_seconds", "Time to the last token.", ["model"], buckets=_SECONDS, **own
        )
        for name, meaning, read in (
            ("memory_bytes", "Resident memory.", lambda: psutil.Process().memory_info().rss),
            ("blocklist_documents", "Protected documents.", lambda: blocklist().documents),
            ("blocklist_healthy", "0 on an older copy.", lambda: not blocklist().problem),
            ("blocklist_age_seconds", "Since the copy was current.", lambda: blocklist().age),
        ):
            Gauge(name, meaning, **own).set_function(read)

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def snapshot(self) -> Snapshot:
        return [
            {
                "about": [family.name, family.documentation, family.type],
                "samples": [
                    [sample.name, {**sample.labels, "replica": self._replica}, sample.value]
                    for sample in family.samples
                    if not sample.name.endswith("_created")
                ],
            }
            for family in self._registry.collect()
        ]


def exposition(snapshots: Iterable[Snapshot]) -> bytes:
    families: dict[str, Metric] = {}
    for snapshot in snapshots:
        for family in snapshot:
            merged = families.setdefault(family["about"][0], Metric(*family["about"]))
            for sample in family["samples"]:
                merged.add_sample(*sample)
    return generate_latest(_Merged(families))


class _Merged:
    def __init__(self, families: Mapping[str, Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())
