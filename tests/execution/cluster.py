"""A real Ray cluster on one machine. Each node has a network, processes and a home of its own.

The nodes share a bridge with no route out, and end when the test's process does.
"""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil

from tests.environments import borrow_kernels
from tests.waiting import eventually

ROOT = Path(__file__).parents[2]
HEAD_ADDRESS = "10.77.0.1:6379"
_FAKE_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
_FAKE_HEAD = "f" * 51 + "00000"
_STORE_BYTES = 100_000_000


# Clusters start slowly on slow processors.
wait_for = partial(eventually, seconds=400)


def _hold(command, script=""):
    """Keeps the namespaces that `command` makes, until its standard input closes."""
    process = subprocess.Popen(
        [*command, "bash", "-ec", f"{script}\necho ready\nread -r _"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert (said := process.stdout.readline()) == b"ready\n", said
    return process


class Node:
    def __init__(self, holder, address, home, environment):
        # `home` is where the test sees the node's home folder.
        self.address, self.home = address, home
        self._holder, self._environment = holder, environment
        (self._first,) = psutil.Process(holder.pid).children()
        self.pid = self._first.pid

    def spawn(self, *command, cwd="/", env=None):
        """Standard error is merged into standard output."""
        enter = ["nsenter", "-t", self.pid, "-U", "--preserve-credentials", "-n", "-m", "-p"]
        return subprocess.Popen(
            [str(part) for part in (*enter, "env", "-C", cwd, *command)],
            env=self._environment | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *command, **options):
        process = self.spawn(*command, **options)
        output, _ = process.communicate(timeout=600)
        assert process.returncode == 0, output
        return output

    def processes(self, text):
        """The processes that Ray started on this node, whose command line holds the text."""
        found = self._first.children(recursive=True)
        return [one for one in found if text in " ".join(one.as_dict(["cmdline"])["cmdline"] or [])]

    def kill(self):
        """As a spot instance goes: every process at once, without warning."""
        if self._holder.poll() is None:
            self._first.kill()
            self._holder.communicate()


class Cluster:
    """`home` is the head's home folder. Workers have a disk of their own at that path.

    `hidden` names further folders that workers see empty. With `node_types` (a name to its
    `resources` and `max_workers`), the real autoscaler adds nodes, inside the head's namespaces.
    Only with `takes_jobs` does it start the dashboard, which is a dozen processes.
    """

    def __init__(self, folder, hidden=(), head_cpus=0, node_types=None, takes_jobs=False):
        self.folder, self.home = Path(folder), Path(folder) / "home"
        self._hidden, self._head_cpus, self._node_types = hidden, head_cpus, node_types
        self._takes_jobs, self._nodes = takes_jobs, []

    def __enter__(self):
        # Ray's socket paths must be short.
        self._temp = Path(tempfile.mkdtemp(dir="/tmp"))
        self._token = secrets.token_hex(32)
        bridge = "ip link add name switch type bridge; ip link set switch up"
        self._switch = _hold(["unshare", "--map-root-user", "--net"], bridge)
        try:
            self._start_head()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in self._nodes:
            node.kill()
        self._switch.communicate()
        shutil.rmtree(self._temp, ignore_errors=True)

    def add_worker(self, name, cpus=1, gpus=0, resources=None):
        """The GPUs are logical: Ray schedules by them, and no hardware is behind them."""
        node = self.add_machine(name)
        options = [
            "--num-cpus",
            cpus,
            "--num-gpus",
            gpus,
            "--resources",
            json.dumps(resources or {}),
        ]
        self._start_ray(node, "--address", HEAD_ADDRESS, *options)
        return node

    def add_machine(self, name):
        """A node on the same network, with nothing running on it."""
        number = len(self._nodes) + 1
        home, temp = self.folder / name, self._temp / str(number)
        for folder in (home, temp):
            folder.mkdir(parents=True, exist_ok=True)
        # Without this file, Ray's dashboard probes cloud metadata addresses.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        mounts = [["--bind", temp, self._temp]]
        if home != self.home:
            mounts += [["--bind", home, self.home]]
            mounts += [["-t", "tmpfs", "hidden", path] for path in self._hidden]
        script = "\n".join(shlex.join(map(str, ["mount", *mount])) for mount in mounts)
        switch = ["nsenter", "-t", str(self._switch.pid), "-U", "--preserve-credentials", "-n"]
        holder = _hold(
            [*switch, "unshare", "--net", "--pid", "--kill-child", "--mount-proc"], script
        )
        node = Node(holder, f"10.77.0.{number}", home, self._environment(name))
        self._nodes.append(node)
        cable = f"ip link add name port{number} type veth peer name eth0 netns {node.pid}"
        plug = f"ip link set port{number} master switch up"
        subprocess.run([*switch, "bash", "-ec", f"{cable}; {plug}"], check=True)
        up = f"ip link set lo up; ip address add {node.address}/24 dev eth0; ip link set eth0 up"
        node.run("bash", "-ec", up)
        return node

    def submit(self, project, *command):
        """`ray job submit`, on the head. The process prints the job's log."""
        submit = ["ray", "job", "submit", "--address", "http://127.0.0.1:8265"]
        # The kernels lie in __pycache__, which Ray would leave out.
        env = {"RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES": ""}
        return self.head.spawn(*submit, "--working-dir", ".", "--", *command, cwd=project, env=env)

    def _start_head(self):
        self.head = self.add_machine(self.home.name)
        options, environment = ["--head", "--num-cpus", self._head_cpus, "--num-gpus", 0], {}
        options += ["--include-dashboard", self._takes_jobs]
        if self._node_types:
            # Where `ray up` puts it.
            config = self.home / "ray_bootstrap_config.yaml"
            config.write_text(json.dumps(_autoscaling_config(self._node_types)))
            options += ["--autoscaling-config", config]
            environment = {
                "RAY_FAKE_CLUSTER": "1",
                "AUTOSCALER_UPDATE_INTERVAL_S": "1",
                "RAY_enable_autoscaler_v2": "1",
                "RAY_CLOUD_INSTANCE_ID": _FAKE_HEAD,
                "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _FAKE_HEAD,
                "RAY_NODE_TYPE_NAME": "ray.head.default",
            }
        self._start_ray(self.head, *options, env=environment)

    def _start_ray(self, node, *options, env=None):
        own = ["--node-ip-address", node.address, "--object-store-memory", _STORE_BYTES]
        command = shlex.join(map(str, ["ray", "start", *own, *options]))
        # Ray's daemons would keep the pipe open.
        node.run("bash", "-c", f"{command} >~/start.log 2>&1 || ! cat ~/start.log", env=env)

    def _environment(self, name):
        inherited = {key: value for key, value in os.environ.items() if key[:4] != "RAY_"}
        return inherited | {
            "NODE_NAME": name,
            "HOME": str(self.home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "EVALRAY_CACHE": str(self.home / "cache"),
            "RAY_TMPDIR": str(self._temp),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self._token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            # On a busy machine, other programs would starve the workers.
            "RAY_worker_niceness": "0",
            # A lost node is noticed in about ten seconds, instead of a minute.
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_timeout_ms": "3000",
            "RAY_health_check_failure_threshold": "3",
        }


def copy_project(destination):
    """What a user submits: the package and the job scripts."""
    for name in ("evalray", "jobs"):
        shutil.copytree(
            ROOT / name, destination / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    borrow_kernels(destination / "evalray")
    return destination


def _autoscaling_config(node_types):
    types = {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0, "node_config": {}}}
    for name, own in node_types.items():
        resources = own["resources"] | {"object_store_memory": _STORE_BYTES}
        # Real providers' nodes get this label by themselves.
        labels = {"ray.io/node-group": name}
        types[name] = {"node_config": {}, "labels": labels, **own, "resources": resources}
    commands = ["initialization", "setup", "head_setup", "worker_setup"]
    commands += ["head_start_ray", "worker_start_ray"]
    return {
        "cluster_name": "test",
        "max_workers": sum(own["max_workers"] for own in types.values()),
        "provider": {
            "type": "external",
            "module": _FAKE_PROVIDER,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
            "head_node_id": _FAKE_HEAD,
            "gcs_address": HEAD_ADDRESS,
        },
        "available_node_types": types,
        "head_node_type": "ray.head.default",
        "idle_timeout_minutes": 5,
        "cluster_synced_files": [],
        **{name: {} for name in ("auth", "file_mounts")},
        **{f"{name}_commands": [] for name in commands},
    }
