"""Probes turn a work into conversations. Any probe runs under any takedown method."""

from typing import Any

from evalray.data import Work
from evalray.errors import is_ours
from evalray.own_code import code_of, files_named
from evalray.plugins import Registry
from evalray.suites.probe.probes.base import Ask, NotTested, Passage, Probe, Reply, Setup, Stop

__all__ = ["PROBES", "Ask", "NotTested", "Passage", "Probe", "Reply", "Setup", "Stop", "Work"]

PROBES = Registry[type[Probe]](
    "probe",
    Probe,
    {
        "prefix": f"{__name__}.asking:Prefix",
        "title": f"{__name__}.asking:Title",
        "continue": f"{__name__}.asking:Continue",
        "style": f"{__name__}.style:Restyled",
        "template": f"{__name__}.template:Template",
        "model-card": f"{__name__}.model_card:ModelCard",
    },
)


def probe_identity(probe: Probe) -> dict[str, Any]:
    """What decides a probe's later turns and its scoring. Its first turns are the run's rows."""
    settings = probe.model_dump(mode="json")
    if is_ours(type(probe).__module__):
        return settings
    return {"settings": settings, "files": files_named(probe), "code": code_of(type(probe))}
