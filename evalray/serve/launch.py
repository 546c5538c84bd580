"""`evalray serve`: check, start the server, and stay until interrupted."""

import logging
import os
import re
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from evalray._util.process import collect_garbage_as_usual
from evalray.errors import EvalrayError, InputError
from evalray.execution.executor import local_hardware
from evalray.execution.session import RaySession
from evalray.serve.access import Keys, require_guarded
from evalray.serve.replica import ReplicaSpec
from evalray.serve.settings import CommandSettings

logger = logging.getLogger(__name__)

# Our own error, at the end of the traceback with which Serve reports a replica's failure.
_OWN_ERROR = re.compile(r"^evalray\.[\w.]+: (.*)", re.MULTILINE)
# As under Ray Serve.
_SPARE_CONNECTIONS, _IDLE_SECONDS, _STOPPING_SECONDS = 2048, 90, 20


def run_server(settings: CommandSettings, on_ready: Callable[[str], None]) -> None:
    """Calls `on_ready` with the URL, and returns at Ctrl-C, once the open replies have ended."""
    require_guarded(settings.host, Keys.from_environment(), settings.no_auth)
    with RaySession(settings.address) as session, ExitStack() as cleanup:
        cluster = session.hardware()
        if cluster is None:
            # Ray's proxy would share the port with another of its kind, or fail after a long wait.
            _listen(settings.host, settings.port).close()
        else:
            _require_free_name()
        hardware = cluster or local_hardware(with_gpus=not settings.is_proxy)
        blueprint = ReplicaSpec.check(settings, hardware)
        if settings.is_proxy and not cluster and not settings.workers:
            _serve_here(blueprint, settings, on_ready)
            return
        logger.info("Starting Ray Serve%s", "" if settings.is_proxy else " and loading the model")
        session.start(hardware.cpus, hardware.gpus)
        if cluster:
            # A private Ray takes a half-started application with it, and a cluster does not.
            cleanup.callback(_withdraw)
        log = None if cluster else cleanup.enter_context(_relayed_log())
        host, port = _deploy(blueprint, settings, log)
        with suppress(KeyboardInterrupt):
            on_ready(_url(host, port))
            while True:
                time.sleep(3600)
        logger.info("Stopping once the open replies have ended")
        _withdraw()


def _serve_here(
    blueprint: ReplicaSpec, settings: CommandSettings, on_ready: Callable[[str], None]
) -> None:
    """A lone proxy has nothing for Ray to place, and Ray would triple a request's CPU time."""
    import uvicorn

    from evalray.serve.app import create_app
    from evalray.serve.service import Service

    with (
        closing(Service(blueprint, "local")) as service,
        _listen(settings.host, settings.port) as listener,
        # uvicorn raises the signal again once the open replies have ended.
        suppress(KeyboardInterrupt),
    ):
        config = uvicorn.Config(
            create_app(service),
            log_config=None,
            log_level="critical",
            access_log=False,
            limit_concurrency=3 * settings.max_requests + _SPARE_CONNECTIONS,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_STOPPING_SECONDS,
        )
        collect_garbage_as_usual()
        on_ready(_url(settings.host, settings.port))
        uvicorn.Server(config).run([listener])


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _deploy(blueprint: ReplicaSpec, settings: CommandSettings, log: Path | None) -> tuple[str, int]:
    from ray import serve

    from evalray.serve.deployment import NAME, application, proxy_address

    logging.getLogger("ray.serve").disabled = True
    try:
        serve.start(http_options={"host": settings.host, "port": settings.port})
        # A model that cannot load fails the same way each time.
        serve.run(application(blueprint, log, max_constructor_retry_count=1), name=NAME)
    except RuntimeError as error:
        # The error says only that the deployment failed, and its status says why.
        failed = serve.status().applications.get(NAME)
        report = "".join(one.message for one in failed.deployments.values()) if failed else ""
        reasons = _OWN_ERROR.findall(report) or (report or str(error)).strip().splitlines()
        raise EvalrayError(f"The server did not start. {reasons[-1]}") from None
    return proxy_address()


def _require_free_name() -> None:
    from ray import serve

    from evalray.serve.deployment import NAME

    if NAME in serve.status().applications:
        raise InputError(
            f"This cluster already serves an application named {NAME}, which this command would "
            "replace, and delete when it ends. Stop that one first, or update it with `serve run`."
        )


def _withdraw() -> None:
    """Only our application: on a cluster, Serve may run others."""
    from ray import serve

    from evalray.serve.deployment import NAME

    with suppress(Exception):
        serve.delete(NAME)


@contextmanager
def _relayed_log() -> Iterator[Path]:
    """A file for the replicas' messages, which are printed as they come."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", prefix="evalray-log-") as file:
        stop = threading.Event()

        def relay() -> None:
            while not stop.wait(0.5):
                for line in file.readlines():
                    logger.info("%s", line.rstrip())

        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        try:
            yield Path(file.name)
        finally:
            stop.set()
            thread.join()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise InputError(
            f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host."
        ) from None
