"""What can be checked of the images and the compose file without a Docker engine."""

import json
import os
import re
import shlex
import subprocess
import time
import tomllib
from contextlib import suppress

import pytest
import redis
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import evalray
from tests.deploy import files
from tests.deploy.files import ROOT
from tests.tools import tool

KEYS = ("RAY_AUTH_TOKEN", "EVALRAY_API_KEY", "EVALRAY_ADMIN_KEY", "EVALRAY_REDIS_PASSWORD")
COMPOSE = ROOT / "docker/compose.yaml"


def compose(text, keys=KEYS):
    command = [
        tool("docker-compose"),
        "--env-file",
        os.devnull,
        "-f",
        "-",
        "config",
        "--format=json",
    ]
    environment = {name: f"{name}-value" for name in keys}
    options = {"capture_output": True, "text": True, "cwd": COMPOSE.parent}
    return subprocess.run(command, input=text, env=environment, **options)


@pytest.fixture(scope="module")
def services():
    result = compose(COMPOSE.read_text())
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


def test_the_dockerfile_and_its_scripts_pass_their_linters():
    subprocess.run([tool("hadolint"), ROOT / "docker/Dockerfile"], check=True)
    subprocess.run([tool("shellcheck"), *ROOT.glob("docker/*.sh")], check=True)


def test_compose_publishes_on_loopback_only_and_its_commands_parse(services):
    from ray.scripts.scripts import start

    assert services.keys() == {"head", "worker", "redis", "server"}
    published = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in published] == ["127.0.0.1"] * 2
    head, worker = (
        start.make_context("start", services[node]["command"][2:]).params
        for node in ("head", "worker")
    )
    assert (head["num_cpus"], worker["address"]) == (0, f"head:{head['port']}")
    settings = files.settings_of(services["server"]["command"])
    assert settings.port == services["server"]["ports"][0]["target"]
    assert not settings.no_auth


def test_compose_builds_its_image_once_and_never_pulls_that_name(services):
    ours = [one for one in services.values() if one["image"] == services["head"]["image"]]
    assert ["build" in one for one in ours].count(True) == 1
    assert [one["pull_policy"] for one in ours] == ["never"] * 3


def test_compose_refuses_a_misspelt_key_and_a_missing_secret():
    wrong = files.misspelt(yaml.safe_load(COMPOSE.read_text()), "services", "head", "ports")
    assert "'port' not allowed" in compose(yaml.safe_dump(wrong)).stderr
    for key in KEYS:
        assert key in compose(COMPOSE.read_text(), set(KEYS) - {key}).stderr


def redis_container():
    *_, stateful = files.documents("deploy/rayservice.yaml")
    return stateful["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize("where", ["compose", "kubernetes"])
def test_redis_has_a_password_persists_and_never_evicts(where, services, tmp_path):
    password = "EVALRAY_REDIS_PASSWORD-value"
    words = services["redis"]["command"] if where == "compose" else redis_container()["args"]
    program, *arguments = (word.replace("$(REDISCLI_AUTH)", password) for word in words)
    socket = tmp_path / "s"
    command = [tool(program), *arguments, "--port", "0", "--unixsocket", socket.name]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        try:
            client = redis.Redis(unix_socket_path=str(socket), password=password)
            while server.poll() is None:
                with suppress(redis.ConnectionError):
                    config = client.config_get("*")
                    break
                time.sleep(0.05)
            assert (config["appendonly"], config["maxmemory-policy"]) == ("yes", "noeviction")
            with pytest.raises(redis.AuthenticationError):
                redis.Redis(unix_socket_path=str(socket), retry=None).ping()
        finally:
            server.terminate()


def test_versions_agree(services):
    cpu, cuda = files.pins("cpu"), files.pins("cuda")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for text in [*project["dependencies"], *project["optional-dependencies"]["vllm"]]:
        wanted = Requirement(text)
        name = canonicalize_name(wanted.name)
        assert name in cuda, "run docker/pin-cuda.sh"
        assert all(pins[name] in wanted.specifier for pins in (cpu, cuda) if name in pins)
    differing = {name for name in cpu.keys() & cuda.keys() if cpu[name] != cuda[name]}
    held_by_vllm = {"fastapi", "llvmlite", "numba", "numpy", "opentelemetry-proto", "torch"}
    assert differing <= held_by_vllm, "run docker/pin-cuda.sh"
    assert f"vllm=={cuda['vllm']}" in (ROOT / "tests/vllm_support/setup.sh").read_text()

    assert {files.cluster_spec(kind)["rayVersion"] for kind in files.RAY_OBJECTS} == {cpu["ray"]}
    assert services["redis"]["image"] == redis_container()["image"]
    named = [*ROOT.glob("deploy/ray*"), ROOT / "raycluster.yaml", ROOT / "docs/guides/clusters.md"]
    for path in [*named, COMPOSE, ROOT / "docker/Dockerfile"]:
        tags = set(re.findall(r"evalray:(\S+)-(?:cpu|cuda)", path.read_text()))
        assert tags == {evalray.__version__}, path

    (base,) = (shlex.split(rest)[0] for word, rest in files.dockerfile() if word == "FROM")
    python = re.match(r"python:(\d+\.\d+)\.", base)[1]
    assert project["requires-python"] == f">={python}"
    for name in files.PINS.values():
        assert f"Python {python}" in (ROOT / name).read_text()


def test_the_image_runs_as_the_user_that_the_pods_name():
    users = [rest for word, rest in files.dockerfile() if word == "USER"]
    security = files.pods(files.cluster_spec("RayCluster"))[0]["spec"]["securityContext"]
    assert users == [f"{security['runAsUser']}:{security['runAsGroup']}"]
    assert f"--uid {security['runAsUser']} " in (ROOT / "docker/install.sh").read_text()


def test_the_build_is_sent_what_it_copies_and_no_more():
    first, *rules = re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copies = (rest.split()[:-1] for word, rest in files.dockerfile() if word == "COPY")
    assert first == "*"
    assert {rule[1:] for rule in rules if rule[0] == "!"} == {one for c in copies for one in c}
