"""All that a replica is made from, checked before Ray starts and before any weights load."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

import cloudpickle

from evalray.blocklist.live import protect
from evalray.data import read_documents
from evalray.errors import InputError
from evalray.execution.hardware import Hardware
from evalray.execution.plan import Pool, plan_model
from evalray.methods import Method, parse_method, parts_of
from evalray.methods.memfree import MemFree
from evalray.models.backends import ModelSpec
from evalray.models.checkpoint import Checkpoint, find_checkpoint
from evalray.serve.access import ADMIN_KEY, Keys
from evalray.serve.protection import ServedMethods
from evalray.serve.settings import ServeSettings
from evalray.serve.upstream import upstream_key
from evalray.suites.selfcheck.checker import Checker
from evalray.suites.selfcheck.scorers import Scorer, parse_scorer
from evalray.suites.selfcheck.settings import ScorerSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplicaSpec:
    settings: ServeSettings
    spec: ModelSpec
    # None for a proxy that was not asked to load one.
    encoder: Checkpoint | None
    pool: Pool
    keys: Keys
    # Pickled and not yet prepared, so that a replica needs neither a user's file nor our cache.
    methods: bytes = field(repr=False)
    # Pickled likewise, since a scorer may be the user's.
    _checker: bytes = field(repr=False)

    @property
    def checker(self) -> Checker | None:
        """None without the extra that /v1/selfcheck needs."""
        checker: Checker | None = cloudpickle.loads(self._checker)
        return checker

    @classmethod
    def check(cls, settings: ServeSettings, hardware: Hardware) -> "ReplicaSpec":
        """Also brings --protect into --blocklist."""
        keys = Keys.from_environment()
        methods = {name: parse_method(name) for name in settings.method}
        if settings.is_proxy:
            _refuse_logits(methods)
            if not hardware.is_cluster:
                upstream_key(settings)
        scorers = {spec: parse_scorer(spec) for spec in settings.scorer}
        unprepared = cloudpickle.dumps(methods)
        pool = plan_model(settings, hardware).model
        assert pool
        if settings.threads:
            pool = replace(pool, threads=settings.threads, cpus=min(pool.cpus, settings.threads))
        if settings.source:
            # A wrong corpus is reported before the tokenizer's slow import.
            next(read_documents(settings.source), None)
        spec, has_encoder = ModelSpec.find(settings), settings.is_given("encoder")
        encoder = find_checkpoint(settings.encoder) if has_encoder or spec.checkpoint else None
        checker = _find_checker(scorers, settings, spec)
        tokenizer = spec.prompter().tokenizer
        if settings.blocklist and settings.source:
            parts = (part for method in methods.values() for part in parts_of(method))
            sizes = [m.n for m in parts if isinstance(m, MemFree) and m.unit == "token"]
            protect(settings.blocklist, read_documents(settings.source), tokenizer, *sizes[:1])
        ServedMethods(settings, methods, tokenizer).close()
        if keys.admin and not settings.blocklist:
            logger.warning("%s is set, but without --blocklist nothing can be added.", ADMIN_KEY)
        return cls(settings, spec, encoder, pool, keys, unprepared, cloudpickle.dumps(checker))


def _refuse_logits(methods: Mapping[str, Method]) -> None:
    for name, method in methods.items():
        if method.needs_logits or method.needs_protected_text:
            raise InputError(
                f"--method {name} needs logits, which an upstream does not give. Use --method "
                "scrub, or serve the model itself with --backend torch or vllm."
            )


def _find_checker(
    scorers: Mapping[str, Scorer], settings: ServeSettings, served: ModelSpec
) -> Checker | None:
    is_asked_for = settings.is_given(*ScorerSettings.model_fields)
    # spaCy would bring torch into a proxy.
    if not is_asked_for and (settings.is_proxy or not find_spec("spacy")):
        return None
    revision = served.checkpoint and served.checkpoint.weights.revision
    checker = Checker.find(scorers, settings, settings)
    for identity in (scorer.identity() for scorer in checker.scorers.values()):
        # A caller who makes each word a sentence could read a protected text off the scores.
        is_served = identity.get("model") in (None, revision)
        if identity["scorer"] == "probability" and is_served:
            raise InputError(
                "--scorer probability would show callers how likely the words are that a method "
                "banned. Give it a model other than the served one, as in probability:model=NAME."
            )
    return checker
