"""The Ray Serve deployment: a thin shell around the service and its FastAPI application."""

import json
import logging
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.experimental import internal_kv
from ray.serve.config import HTTPOptions
from ray.serve.context import _get_global_client

from evalray._util.process import collect_garbage_as_usual, collect_garbage_rarely
from evalray.errors import EvalrayError
from evalray.serve.access import Keys, require_guarded
from evalray.serve.app import create_app
from evalray.serve.prometheus import ReplicaMetrics, Snapshot
from evalray.serve.replica import ReplicaSpec
from evalray.serve.service import Service

NAME = "evalray"
# Ray's own limits lie well above the gate's, so that /healthz gets through a full queue and a
# caller is refused in OpenAI's shape.
_SPARE_REQUESTS = 1024
_SHARE_SECONDS, _STALE_SECONDS = 1, 30


def application(
    blueprint: ReplicaSpec, log: Path | None = None, **options: Any
) -> serve.Application:
    """Replicas append their messages to `log`, or else write them to Ray's logs."""
    settings, pool = blueprint.settings, blueprint.pool
    if pool.min_size == pool.max_size:
        options["num_replicas"] = pool.min_size
    else:
        options["autoscaling_config"] = {
            "min_replicas": pool.min_size,
            "max_replicas": pool.max_size,
            "target_ongoing_requests": settings.target_requests or settings.max_requests / 4,
        }
    wishes = {"accelerator_type": pool.accelerator, "label_selector": dict(pool.labels)}
    placement = {name: wish for name, wish in wishes.items() if wish}
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name=NAME,
        ray_actor_options={"num_cpus": pool.cpus, "num_gpus": pool.gpus, **placement},
        max_ongoing_requests=3 * settings.max_requests + _SPARE_REQUESTS,
        max_queued_requests=_SPARE_REQUESTS,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        graceful_shutdown_wait_loop_s=0.5,
        logging_config={"enable_access_log": False},
        **options,
    )
    bound: serve.Application = deployment.bind(blueprint, log)
    return bound


def proxy_address() -> tuple[str, int]:
    """Where Serve really listens. Whoever started it decided, and no host means every address."""
    client = _get_global_client(raise_if_no_controller_running=False)
    options = client.http_config if client else HTTPOptions()
    return options.host or "localhost", options.port


class Replica:
    def __init__(self, blueprint: ReplicaSpec, log: Path | None) -> None:
        collect_garbage_rarely()
        context = serve.get_replica_context()
        name = context.replica_id.unique_id
        _log_to(log, name)
        keys = blueprint.keys.or_else(Keys.from_environment())
        require_guarded(proxy_address()[0], keys, blueprint.settings.no_auth)
        self._service = Service(blueprint, name, keys)
        self._board = _Board(context.app_name, name, self._service.monitor)
        collect_garbage_as_usual()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, self._board.others)

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here."""
        if self._service.source.is_broken:
            raise EvalrayError("The model's engine has failed.")

    def __del__(self) -> None:
        if hasattr(self, "_board"):
            self._board.close()
            self._service.close()


class _Board:
    """A scrape reaches any one replica, so each posts its metrics where the others can read."""

    def __init__(self, application: str, replica: str, monitor: ReplicaMetrics) -> None:
        self._prefix = f"evalray-metrics/{application}/".encode()
        self._key, self._monitor = self._prefix + replica.encode(), monitor
        self._closed, self._posting = threading.Event(), threading.Lock()
        threading.Thread(target=self._keep_posting, name="evalray-metrics", daemon=True).start()

    def others(self) -> list[Snapshot]:
        # Or the next scrape, at another replica, could show older counts than this one, which
        # Prometheus would take for a restart.
        self._post()
        snapshots = []
        for key in set(internal_kv._internal_kv_list(self._prefix)) - {self._key}:
            posted, snapshot = json.loads(internal_kv._internal_kv_get(key) or "[0, []]")
            if time.time() - posted < _STALE_SECONDS:
                snapshots.append(snapshot)
            else:
                internal_kv._internal_kv_del(key)
        return snapshots

    def close(self) -> None:
        self._closed.set()

    def _keep_posting(self) -> None:
        while not self._closed.is_set():
            self._post()
            self._closed.wait(_SHARE_SECONDS)

    def _post(self) -> None:
        # Replicas go on serving while the cluster's head is away.
        with self._posting, suppress(Exception):
            note = json.dumps([time.time(), self._monitor.snapshot()])
            internal_kv._internal_kv_put(self._key, note)


def _log_to(path: Path | None, replica: str) -> None:
    handler = logging.FileHandler(path, encoding="utf-8") if path else logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s replica {replica}: %(message)s", "%X"))
    logger = logging.getLogger("evalray")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
