"""Protected models behind an OpenAI-style API, on Ray Serve."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from evalray.serve.settings import ServeSettings

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["ServeSettings", "build"]


def build(args: Mapping[str, Any]) -> "Application":
    """Build the Ray Serve application. A Serve config names this as `evalray.serve:build`.

    Args:
        args: The settings of `evalray serve`, under the names of its flags.

    Returns:
        The application, for `serve run` or a RayService.
    """
    from evalray.execution.executor import local_hardware
    from evalray.execution.session import RaySession
    from evalray.serve.access import Keys, require_guarded
    from evalray.serve.deployment import application, proxy_address
    from evalray.serve.replica import ReplicaSpec

    settings = ServeSettings.parse({key.replace("-", "_"): value for key, value in args.items()})
    cluster = RaySession(None).hardware()
    if cluster:
        # Each replica checks this too, but only after Serve has tried to start it several times.
        require_guarded(proxy_address()[0], Keys.from_environment(), settings.no_auth)
    hardware = cluster or local_hardware(with_gpus=not settings.is_proxy)
    return application(ReplicaSpec.check(settings, hardware))
