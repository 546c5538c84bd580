"""Joining a Ray cluster, or starting a private one that talks to nothing but loopback."""

import logging
import os
import secrets
import shutil
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from evalray.errors import EvalrayError, InputError, describe
from evalray.execution.hardware import Hardware

logger = logging.getLogger(__name__)

# Ray reads these when it is imported.
_BEFORE_IMPORT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the current folder and build the environment again.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Anything less prints a false alarm, in red, about restarting Ray Data's actors.
    "RAY_BACKEND_LOG_LEVEL": "fatal",
}
_PRIVATE = {
    # Keeps every port on loopback, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # By default any other program, Ray's own monitors included, would starve the model.
    "RAY_worker_niceness": "0",
    # These workers would never be used, since they lack the runtime environment.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_OBJECT_STORE_BYTES = 2**29
# Socket paths inside Ray's folder may have about 100 bytes, of which Ray takes 70.
_LONGEST_TEMP_ROOT = 12
_IS_WINDOWS = sys.platform == "win32"
_HOME = "USERPROFILE" if _IS_WINDOWS else "HOME"


class RaySession:
    """A cluster is joined at once. A private Ray starts at `start`, when there is work for it.

    A Ray that the caller started is used, and left running.
    """

    def __init__(self, address: str | None, gpus: int = 0) -> None:
        """A private Ray gets at least `gpus`: a later run may need more than the first."""
        self._gpus, self._is_private = gpus, False
        self._address = address or os.environ.get("RAY_ADDRESS")
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if not _is_connected() and self._address not in (None, "", "local"):
            self._join(str(self._address))
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def hardware(self) -> Hardware | None:
        """None where the run is for this machine alone."""
        if self._is_private or not _is_connected():
            return None
        from evalray.execution.cluster import describe_cluster

        return describe_cluster()

    def start(self, cpus: int, gpus: int) -> None:
        if _is_connected():
            return
        self._is_private = True
        folder = Path(tempfile.mkdtemp(prefix="evalray-", dir=_temp_root(_IS_WINDOWS)))
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        # Without this file in its home, Ray's dashboard probes cloud metadata addresses.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        (folder / "token").write_text(secrets.token_hex(32))
        token = {"RAY_AUTH_TOKEN_PATH": str(folder / "token"), "RAY_AUTH_TOKEN": None}
        self._cleanup.enter_context(_environment(_BEFORE_IMPORT | _PRIVATE | token))
        import ray

        # The variable comes too late if the caller has imported Ray already.
        constants = ray._private.ray_constants
        self._cleanup.callback(
            setattr, constants, "ENABLE_RAY_CLUSTER", constants.ENABLE_RAY_CLUSTER
        )
        constants.ENABLE_RAY_CLUSTER = False
        # Ray's own processes find packages installed with --user through the home folder.
        inherited = {_HOME: str(folder), "PYTHONUSERBASE": site.getuserbase()}
        for_workers = {_HOME: str(Path.home())}
        try:
            with _environment(inherited):
                self._init(
                    address="local",
                    num_cpus=cpus,
                    # torch's count: where Ray finds fewer (MIG, WSL), it would wait for ever.
                    num_gpus=max(gpus, self._gpus),
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    runtime_env={"env_vars": for_workers},
                    _temp_dir=str(folder),
                )
        except Exception as error:
            raise EvalrayError(
                f"Ray did not start ({describe(error)}). Try again when the machine is less busy, "
                "or use --executor inline."
            ) from error

    def _join(self, address: str) -> None:
        advice = "Give the head's HOST:PORT (usually 6379), or submit with `ray job submit`."
        if "://" in address:
            raise InputError(f"Cannot run through the Ray address {address}. {advice}")
        try:
            if address != "auto":
                # Ray itself would keep trying for minutes.
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
            self._cleanup.enter_context(_environment(_BEFORE_IMPORT))
            self._init(address=address)
        except Exception as error:
            self._cleanup.close()
            raise InputError(
                f"Cannot join the Ray cluster at {address} ({describe(error)}). {advice}"
            ) from error

    def _init(self, **options: Any) -> None:
        import ray

        # Ray would present the token of this process's last session.
        raylet: Any = ray._raylet
        raylet.AuthenticationTokenLoader.instance().reset_cache()
        # Ray prints every retry to standard output, where --json allows nothing but the summary.
        worker: Any = ray._private.worker
        self._cleanup.callback(setattr, worker, "print_to_stdstream", worker.print_to_stdstream)
        worker.print_to_stdstream = _relay
        self._cleanup.callback(ray.shutdown, wait_for_processes=True)
        # Or a late call from one of Ray Data's threads would start another Ray, without our care.
        self._cleanup.callback(setattr, ray._private.auto_init_hook, "enable_auto_connect", False)
        with _muted(), _keeping_sigterm():
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)


def _temp_root(is_windows: bool) -> str:
    """Windows has no /tmp, and there Ray's sockets are not files."""
    usual = tempfile.gettempdir()
    return usual if is_windows or len(usual) <= _LONGEST_TEMP_ROOT else "/tmp"


def _relay(notice: Mapping[str, Any], ignore_prefix: bool) -> None:
    for text in notice["lines"]:
        if "memory pressure" in text or os.environ.get("EVALRAY_DEBUG"):
            logger.warning("Ray says: %s", text.partition("\n")[0])


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray installs a handler that aborts with a stack trace, and cleans nothing up."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _muted() -> Iterator[None]:
    """Hides the line in which Ray's C++ announces that it was asked to be quiet."""
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextmanager
def _environment(values: Mapping[str, str | None]) -> Iterator[None]:
    def apply(settings: Mapping[str, str | None]) -> None:
        for name, value in settings.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    apply(values)
    try:
        yield
    finally:
        apply(before)
