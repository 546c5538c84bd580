"""What a connected Ray says of its nodes, its autoscaler and its actors."""

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

from evalray._util.terminal import format_count
from evalray.errors import InputError, describe
from evalray.execution.hardware import Hardware, Node
from evalray.execution.plan import NODE_GROUP, Pool

_ACCELERATOR = "accelerator_type:"
_EXAMPLE = "{gpu: {resources: {CPU: 8, GPU: 1}, max_workers: 4}}"
_NO_LIMIT = 10_000


def survey() -> Hardware:
    alive = _alive()
    nodes = [_node(node["NodeID"], node["Resources"]) for node in alive]
    groups = Counter(node["Labels"].get(NODE_GROUP) for node in alive)
    types = _declared_types() or _launcher_types() or _reported_types()
    addable = [
        _node(name, resources, max(0, most - groups[name]))
        for name, (resources, most) in types.items()
    ]
    # KubeRay sets the variable in its pods.
    managed = any(groups) or "RAY_CLUSTER_NAME" in os.environ
    idle = not any(node.cpus or node.gpus for node in nodes)
    return Hardware.of_cluster(nodes, addable, open_ended=not types and (managed or idle))


def live_nodes() -> set[str]:
    return {node["NodeID"] for node in _alive()}


def is_running(actor: str, node: str, pid: int) -> bool:
    """Whether the actor is still that process. Ray restarts it under the same id."""
    found = ray._private.state.state.actor_table(actor)
    return bool((found["State"], found["Address"]["NodeID"], found["Pid"]) == ("ALIVE", node, pid))


def explain_wait(pool: Pool) -> tuple[str, bool]:
    """Why no such worker has started, and whether the autoscaler says that none ever will."""
    state = _autoscaler_state()
    starting = Counter(instance.ray_node_type_name for instance in state.pending_instances)
    for request in state.pending_instance_requests:
        starting[request.ray_node_type_name] += request.count
    if starting:
        nodes = " and ".join(
            f"{format_count(n, 'node')} of '{name}'" for name, n in starting.items()
        )
        return f"The autoscaler is starting {nodes}.", False
    if state.failed_instance_requests:
        failed = state.failed_instance_requests[-1]
        return (
            f"The autoscaler could not start '{failed.ray_node_type_name}': {failed.reason}",
            False,
        )
    alive = _alive()
    if any(_could_hold(_node(node["NodeID"], node["Resources"]), pool) for node in alive):
        return "Ray is starting it, or other work has taken its place.", False
    shapes = (request.resources_bundle for request in state.infeasible_resource_requests)
    refused = {(shape.get("CPU", 0), shape.get("GPU", 0)) for shape in shapes}
    # Nodes that are started by hand belong to no group, and more of them may yet come.
    if (pool.cpus, pool.gpus) in refused and any(NODE_GROUP in node["Labels"] for node in alive):
        return "No node has that, and the autoscaler can add none that does.", True
    return "No node has that yet; `ray status` shows the cluster.", False


def _could_hold(node: Node, pool: Pool) -> bool:
    if pool.gpus:
        return bool(node.seats(pool.gpus, pool.accelerator))
    return node.cpus >= pool.cpus and not (pool.labels and node.gpus)


def _alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _node(name: str, resources: Mapping[str, float], count: int = 1) -> Node:
    kinds = (key.removeprefix(_ACCELERATOR) for key in resources if key.startswith(_ACCELERATOR))
    cpus, gpus = (int(resources.get(key, 0)) for key in ("CPU", "GPU"))
    return Node(name, cpus, gpus, frozenset(kinds), count)


def _autoscaler_state() -> Any:
    """Empty unless version 2 of the autoscaler runs."""
    from ray.core.generated import autoscaler_pb2

    reply: Any = vars(autoscaler_pb2)["GetClusterStatusReply"]()
    with suppress(ray.exceptions.RayError):
        worker: Any = ray._private.worker.global_worker
        reply.ParseFromString(worker.gcs_client.get_cluster_status(timeout_s=5))
    return reply.autoscaling_state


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


def _reported_types() -> _Types:
    """Some hosted autoscalers tell Ray their node types. The open-source one does not."""
    config = ray._private.state.state.get_cluster_config()
    return {
        group.name: (dict(group.resources), _NO_LIMIT if group.max_count < 0 else group.max_count)
        for group in (config.node_group_configs if config else ())
    }


def _read_types(types: Mapping[str, Any]) -> _Types:
    found = {}
    for name, own in types.items():
        resources = {key: float(amount) for key, amount in own["resources"].items()}
        if "CPU" not in resources:
            raise KeyError("CPU")
        found[str(name)] = resources, int(own["max_workers"])
    return found
