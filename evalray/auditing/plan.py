"""From an audit's file to the settings of each of its runs."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from evalray._util.junit import write_to
from evalray.data.config import flag_names, read_yaml
from evalray.errors import InputError, did_you_mean
from evalray.hashing import digest
from evalray.report.audit import NAME
from evalray.report.gates import parse_gates
from evalray.report.run import shortest_ends
from evalray.settings import RunSettings, flag_of, holds_credentials
from evalray.suites import SUITES, SuiteClasses

Values = dict[str, Any]
Source = str | os.PathLike[str] | Mapping[str, Any]

_EXAMPLES = {"example:quick": Path(__file__).with_name("quick.yaml")}
# Names become folders.
_NAME = re.compile(r"\w[\w.+@-]{0,99}")
_OWN_FILES = (NAME, "report.html")
_OF_THE_WHOLE = ("output", "address", "dry_run", "junit")


@dataclass(frozen=True)
class PlannedRun:
    """One run: a suite, under the name that the file gives it, on one model."""

    name: str
    # The label of one of the audit's models; empty where the suite has its own, or none.
    model: str
    suite: str
    # Its `fail_if` holds its own gates.
    settings: RunSettings

    @property
    def folder(self) -> str:
        return _folder(self.name, self.model)


@dataclass(frozen=True)
class AuditPlan:
    parts: Sequence[PlannedRun]
    # Each applies to the runs that have its metric.
    gates: Sequence[str]
    # Without one, each run goes to its default folder, and there is no common report.
    output: str | None
    address: str | None
    # Whether the user chose `output`.
    is_named: bool = True

    def into(self, output: str) -> "AuditPlan":
        parts = []
        for part in self.parts:
            settings = part.settings.model_copy(update={"output": f"{output}/{part.folder}"})
            parts.append(replace(part, settings=settings))
        return replace(self, parts=parts, output=output)


def read_plan(source: Source, flags: Mapping[str, Any]) -> AuditPlan:
    """From the weakest: the file's top level, a model's settings, a suite's, and `flags`."""
    write_to(flags.get("junit"))
    where, content = _read(source)
    top, flags = _set(flag_names(content, where)), dict(flags)
    write_to(top.get("junit"))
    sections = _sections(top.pop("suites", None), where)
    if "model" in top and "models" in top:
        raise InputError(f"{where} has both `model` and `models`. Keep one.")
    if isinstance(top.get("model"), Mapping):
        raise InputError(
            f"{where}: `model` takes an id or a folder. Put its settings beside it, or give it "
            "a name under `models`."
        )
    listed, chosen = top.pop("models", top.pop("model", None)), flags.pop("model", None)
    models = _models(chosen or listed, where)
    if clash := next((label for label in models if label in sections), None):
        raise InputError(f"{where}: '{clash}' names both a model and a suite. Rename one.")
    if models and not any(_takes_models(*section) for section in sections.values()):
        raise InputError(
            f"Nothing would audit {', '.join(models)}: each suite in {where} has a model of its "
            "own, or none. Remove `model:` from the suites that should."
        )

    stem = re.sub(r"\W+", "-", PurePath(where).stem) if isinstance(source, str | PurePath) else ""
    default = "-".join(filter(None, ["runs/audit", stem, chosen and digest(models)[:8]]))
    is_named = "output" in flags or "output" in top
    output = _text("output", flags.pop("output", top.pop("output", default)), where)
    address = flags.get("address", top.get("address"))
    gates = [*_listed(top.pop("fail_if", ())), *_listed(flags.pop("fail_if", ()))]
    parse_gates(gates := [_text("fail_if", gate, where) for gate in gates])
    if top.get("dry_run") or flags.get("dry_run"):
        raise InputError("A dry run is asked for on the command line: evalray audit --dry-run.")
    known = {name for suite, _ in sections.values() for name in suite.settings.model_fields}
    for name in (*top, *flags, *(name for own in models.values() for name in own)):
        if name not in known and name != "model":
            hint = did_you_mean(name, [*known, "models", "suites"])
            raise InputError(f"{where}: '{name}' is a setting of none of its suites.{hint}")

    parts, problems = [], []
    for name, (suite, own) in sections.items():
        fields = suite.settings.model_fields
        for label, shared in _variants(top, models if _takes_models(suite, own) else {}):
            values = {key: value for key, value in shared.items() if key in fields} | own
            values |= {key: value for key, value in flags.items() if key in fields}
            values["output"] = f"{output.rstrip('/')}/{_folder(name, label)}"
            try:
                settings = suite.settings.parse(_set(values))
                parse_gates(settings.fail_if)
                parts.append(PlannedRun(name, label, suite.name, settings))
            except InputError as error:
                problems.append(f"{where}, under {name}: {error}")
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))
    return AuditPlan(parts, gates, output, address, is_named)


def plan_together(suites: Mapping[str, RunSettings]) -> AuditPlan:
    """For one command that asks for several suites. All have its -o and its gates."""
    first = next(iter(suites.values()))
    parse_gates(first.fail_if)
    parts = []
    for name, settings in suites.items():
        output = first.output and f"{first.output.rstrip('/')}/{name}"
        own = settings.model_copy(update={"output": output, "fail_if": ()})
        parts.append(PlannedRun(name, "", name, own))
    return AuditPlan(parts, first.fail_if, first.output, first.address)


def _read(source: Source) -> tuple[str, Any]:
    if isinstance(source, Mapping):
        return "The audit", source
    name = os.fspath(source)
    if name.startswith("example:") and name not in _EXAMPLES:
        raise InputError(f"There is no audit called {name}. Try {', '.join(_EXAMPLES)}.")
    return name, read_yaml(_EXAMPLES.get(name) or Path(name).expanduser(), name)


def _sections(content: Any, where: str) -> dict[str, tuple[SuiteClasses, Values]]:
    """By name, the suite and its settings."""
    if not content or not isinstance(content, Mapping):
        raise InputError(
            f"{where} needs `suites:`, and under it a line such as `takedown:` for each suite, "
            "with its settings below. A file of one suite's settings goes to that suite's --config."
        )
    names, sections = [], []
    for key, section in content.items():
        own = _own_settings(section, f"{where}, under {key}")
        # A key such as surprise.py:Surprise cannot name a folder, so its class does.
        is_class = ":" in str(key) and "suite" not in own
        if not is_class:
            _names([key], "suite", where)
        spec = str(own.pop("suite", key))
        try:
            suite, typed = SUITES.find(spec)
        except InputError as error:
            is_own_name = spec == key and not is_class
            advice = " Under a name of your own, add `suite: NAME`." if is_own_name else ""
            raise InputError(f"{where}: {error}{advice}") from None
        names.append(suite.name if is_class else key)
        sections.append((suite, _own_settings(typed, f"{where}, under {key}") | own))
    return dict(zip(_names(names, "suite", where), sections, strict=True))


def _models(content: Any, where: str) -> dict[str, Values]:
    """By label, the settings."""
    if not isinstance(content, Mapping):
        models = [_text("models", one, where) for one in _listed(content or ())]
        ends = shortest_ends([PurePath(model) for model in models]) if models else []
        labels = [re.sub(r"[^\w.+@-]+", "-", end).strip(".+@-")[-99:] or "model" for end in ends]
        named = zip(_names(labels, "model", where), models, strict=True)
        return {label: {"model": model} for label, model in named}
    found = {}
    for label in _names(list(content), "model", where):
        own, place = content[label], f"{where}, under {label}"
        found[label] = _own_settings(own if isinstance(own, Mapping) else {"model": own}, place)
        if not found[label].get("model"):
            raise InputError(f"{place}: add `model:` with a Hugging Face id or a folder.")
        if "fail_if" in found[label]:
            raise InputError(f"{place}: gates go under a suite, or at the top level.")
    return {label: _set(own) for label, own in found.items()}


def _variants(top: Values, models: Mapping[str, Values]) -> Iterator[tuple[str, Values]]:
    yield from ((label, top | own) for label, own in models.items())
    if not models:
        yield "", top


def _takes_models(suite: SuiteClasses, own: Values) -> bool:
    return "model" in suite.settings.model_fields and "model" not in own


def _own_settings(section: Any, where: str) -> Values:
    values = flag_names(section, where)
    if name := next((name for name in _OF_THE_WHOLE if name in values), None):
        raise InputError(f"{where}: {flag_of(name)} is for the whole audit. Move it to the top.")
    return values


def _names(names: Sequence[Any], kind: str, where: str) -> Sequence[str]:
    for name in names:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InputError(
                f"{where}: {name!r} cannot name a {kind}, as it names a folder too. "
                "Use letters, digits, dots and hyphens; quote a word such as no or off."
            )
        if name.casefold() in _OWN_FILES:
            raise InputError(f"{where}: the audit writes {name} itself. Rename that {kind}.")
    # On some file systems they would be one folder.
    folded = [name.casefold() for name in names]
    if twice := next((name for name in names if folded.count(name.casefold()) > 1), None):
        raise InputError(f"{where}: the {kind} '{twice}' is there twice. Give each its own name.")
    return names


def _folder(name: str, model: str) -> str:
    return f"{model}/{name}" if model else name


def _set(values: Values) -> Values:
    return {name: value for name, value in values.items() if value is not None}


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _text(name: str, value: Any, where: str) -> str:
    if not (isinstance(value, str | PurePath) and str(value)) or holds_credentials(str(value)):
        raise InputError(f"{where}: {flag_of(name)[2:]} takes plain text, without credentials.")
    return str(value)
