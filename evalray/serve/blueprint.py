"""All that a replica is made from, checked before Ray starts and before any weights load."""

import logging
from dataclasses import dataclass, field, replace

import cloudpickle

from evalray.blocklist.live import protect
from evalray.data import read_documents
from evalray.execution.hardware import Hardware
from evalray.execution.plan import Pool, plan_model
from evalray.methods import parse_method
from evalray.methods.memfree import MemFree
from evalray.models.backends import ModelSpec
from evalray.models.checkpoint import Checkpoint, find_checkpoint
from evalray.serve.access import ADMIN_KEY, Keys
from evalray.serve.protection import Protection
from evalray.serve.settings import ServeSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    settings: ServeSettings
    spec: ModelSpec
    encoder: Checkpoint
    pool: Pool
    keys: Keys
    # Pickled and not yet prepared, so that a replica needs neither a user's file nor our cache.
    methods: bytes = field(repr=False)

    @classmethod
    def check(cls, settings: ServeSettings, hardware: Hardware) -> "Blueprint":
        """Also brings --protect into --blocklist."""
        keys = Keys.from_environment()
        methods = {name: parse_method(name) for name in settings.method}
        unprepared = cloudpickle.dumps(methods)
        pool = plan_model(settings, hardware).model
        assert pool
        if settings.threads:
            pool = replace(pool, threads=settings.threads, cpus=min(pool.cpus, settings.threads))
        if settings.source:
            # A wrong corpus is reported before the tokenizer's slow import.
            next(read_documents(settings.source), None)
        spec, encoder = ModelSpec.find(settings), find_checkpoint(settings.encoder)
        tokenizer = spec.prompter().tokenizer
        assert tokenizer
        if settings.blocklist and settings.source:
            sizes = [m.n for m in methods.values() if isinstance(m, MemFree) and m.unit == "token"]
            protect(settings.blocklist, read_documents(settings.source), tokenizer, *sizes[:1])
        Protection(settings, methods, tokenizer).close()
        if keys.admin and not settings.blocklist:
            logger.warning("%s is set, but without --blocklist nothing can be added.", ADMIN_KEY)
        return cls(settings, spec, encoder, pool, keys, unprepared)
