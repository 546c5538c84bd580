"""The one private part of Ray Data that evalray replaces, and only while it runs on a cluster.

Ray Data asks the autoscaler for one node more than a busy pool holds, even where the pool has a
fixed size. That starts a GPU node which then sits idle, and `resource_limits` does not prevent it.
The only settings that do are environment variables, which are read when `ray.data` is imported: too
late in a program that has imported it already, and for good in a program that goes on to use it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from ray.data._internal.cluster_autoscaler import rate_based_cluster_autoscaler, shape_requests


@contextmanager
def no_spare_nodes() -> Iterator[None]:
    def only_what_actors_hold(**request: Any) -> Any:
        nothing_more: dict[str, Any] = {"bundle_counts": {}, "over_utilized_shapes": []}
        return shape_requests.build_request(**request | nothing_more)

    with patch.object(rate_based_cluster_autoscaler, "build_request", only_what_actors_hold):
        yield
