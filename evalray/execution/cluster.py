"""What a connected Ray says of its nodes, and of those that its autoscaler can add."""

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

from evalray.errors import InputError, describe
from evalray.execution.hardware import Hardware, Node
from evalray.execution.plan import NODE_GROUP

_ACCELERATOR = "accelerator_type:"
_EXAMPLE = "{gpu: {resources: {CPU: 8, GPU: 1}, max_workers: 4}}"
_NO_LIMIT = 10_000


def describe_cluster() -> Hardware:
    alive = [node for node in ray.nodes() if node["Alive"]]
    nodes = [_node(node["NodeID"], node["Resources"]) for node in alive]
    groups = Counter(node["Labels"].get(NODE_GROUP) for node in alive)
    types = _declared_types() or _launcher_types()
    addable = [
        _node(name, resources, max(0, most - groups[name]))
        for name, (resources, most) in types.items()
    ]
    # KubeRay sets the variable in its pods.
    managed = any(groups) or "RAY_CLUSTER_NAME" in os.environ
    idle = not any(node.cpus or node.gpus for node in nodes)
    return Hardware(nodes, addable, node_types_unknown=not types and (managed or idle))


def _node(name: str, resources: Mapping[str, float], count: int = 1) -> Node:
    kinds = (key.removeprefix(_ACCELERATOR) for key in resources if key.startswith(_ACCELERATOR))
    cpus, gpus = (int(resources.get(key, 0)) for key in ("CPU", "GPU"))
    return Node(name, cpus, gpus, frozenset(kinds), count)


# Each node type's resources, and the most nodes of it.
_Types = dict[str, tuple[dict[str, float], int]]


def _declared_types() -> _Types:
    """KubeRay keeps the node types in Kubernetes, where a job cannot see them."""
    try:
        return _read_types(yaml.safe_load(os.environ.get("EVALRAY_NODE_TYPES", "")) or {})
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read EVALRAY_NODE_TYPES ({describe(error)}). Write it as {_EXAMPLE}."
        ) from None


def _launcher_types() -> _Types:
    """From the file that this cluster's autoscaler reads, if it runs on this node."""
    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        files = [word.partition("=")[2] for word in words if "--autoscaling-config=" in word]
        if files and ours in words:
            # Where it is unreadable or leaves resources out, the types count as unknown.
            with suppress(OSError, yaml.YAMLError, KeyError, TypeError, psutil.Error):
                path = Path(process.cwd(), Path(files[0]).expanduser())
                config = yaml.safe_load(path.read_bytes())
                types = config["available_node_types"]
                del types[config["head_node_type"]]
                limit = {"max_workers": config.get("max_workers", _NO_LIMIT)}
                return _read_types({name: limit | own for name, own in types.items()})
    return {}


def _read_types(types: Mapping[str, Any]) -> _Types:
    found = {}
    for name, own in types.items():
        resources = {key: float(amount) for key, amount in own["resources"].items()}
        if "CPU" not in resources:
            raise KeyError("CPU")
        found[str(name)] = resources, int(own["max_workers"])
    return found
