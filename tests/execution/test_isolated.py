"""Ray in a network namespace of its own, which has loopback and no route out."""

import re
import shlex
import subprocess

import pytest

from tests.commands import EVALRAY

pytestmark = pytest.mark.cluster


def isolated(script, **options):
    """Every process that the script starts ends with it."""
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    command = [*unshare, "bash", "-ec", f"ip link set lo up\n{script}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_local_run_contacts_nothing_but_loopback(small_run, tmp_path):
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,sendto",
        "-o",
        tmp_path / "trace",
    ]
    isolated(shlex.join(map(str, [*trace, *EVALRAY, *small_run, "--executor", "ray"])))
    found = re.findall(r'inet_addr\("(.*?)"|AF_INET6, "(.*?)"', (tmp_path / "trace").read_text())
    addresses = {(four or six).removeprefix("::ffff:") for four, six in found}
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::1"}
