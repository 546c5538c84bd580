"""The deployment files, and validators for them that allow no unknown key."""

import copy
import gzip
import re
from functools import cache
from pathlib import Path

import jsonschema
import kubernetes_validate
import yaml

from evalray.cli import cli
from evalray.cli.options import given
from evalray.serve.settings import CommandSettings
from evalray.suites import SUITES

ROOT = Path(__file__).parents[2]
KUBERNETES = "1.33"
PINS = {"cpu": "constraints.txt", "cuda": "docker/constraints-cuda.txt"}
# Each KubeRay object's file, and the key under which it holds a cluster's spec.
RAY_OBJECTS = {
    "RayCluster": ("raycluster.yaml", None),
    "RayJob": ("deploy/rayjob.yaml", "rayClusterSpec"),
    "RayService": ("deploy/rayservice.yaml", "rayClusterConfig"),
}


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node, deep=False):
        keys = [key.value for key, _ in node.value]
        assert len(keys) == len(set(keys)), f"a key is repeated {node.start_mark}"
        return super().construct_mapping(node, deep)


def documents(name):
    return list(yaml.load_all((ROOT / name).read_text(), _Loader))


def ray_object(kind):
    return documents(RAY_OBJECTS[kind][0])[0]


def cluster_spec(kind):
    spec, key = ray_object(kind)["spec"], RAY_OBJECTS[kind][1]
    return spec[key] if key else spec


def as_cluster(spec):
    metadata = {"name": "evalray", "namespace": "default"}
    return {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": spec}


def pods(spec):
    return [group["template"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]


def variables(container):
    return {one["name"]: one.get("value") or one["valueFrom"] for one in container["env"]}


def misspelt(content, *path):
    """A copy in which the last key of `path` has lost a letter."""
    parent = changed = copy.deepcopy(content)
    for step in path[:-1]:
        parent = parent[step]
    parent[path[-1][:-1]] = parent.pop(path[-1])
    return changed


def closed(schema):
    """`schema`, with no further key allowed wherever it lists some."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    if schema.get("type") == "object" and "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


@cache
def kuberay_validator(path):
    definition = yaml.load(gzip.decompress(path.read_bytes()), yaml.CSafeLoader)
    (version,) = (one for one in definition["spec"]["versions"] if one["name"] == "v1")
    return jsonschema.Draft7Validator(closed(version["schema"]["openAPIV3Schema"]))


def check_kubernetes(content):
    kubernetes_validate.validate(content, KUBERNETES, strict=True)


def settings_of(words):
    """What evalray makes of a command line."""
    program, name, *arguments = words
    assert program == "evalray"
    flags = given(cli.commands[name].make_context(name, arguments).params)
    flags.pop("as_json", None)
    return (CommandSettings if name == "serve" else SUITES[name].settings).parse(flags)


def pins(variant):
    return dict(re.findall(r"^([\w.-]+)==(\S+)", (ROOT / PINS[variant]).read_text(), re.MULTILINE))


def dockerfile():
    """Each instruction, and the rest of its line."""
    text = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE)
