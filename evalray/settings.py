"""Settings that every suite shares.

A setting is declared once, as a field. It serves the flag, the YAML key, the Python argument and
the manifest.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo

from evalray._util.urls import DiscreetText, shown
from evalray.data import Source
from evalray.errors import InputError, did_you_mean

T = TypeVar("T")
_CREDENTIALS = re.compile(
    r"\w+://([^/?]*:[^?]*@|.*[?&][\w-]*(key|secret|sig|token|pass)[\w-]*=)", re.I
)


@dataclass(frozen=True)
class Flag:
    """How the command line spells a setting, beyond `--its-name`."""

    metavar: str | None = None
    aliases: tuple[str, ...] = ()


class Role(Enum):
    """Why a setting stays out of a run's fingerprint."""

    OPERATIONAL = "says where or how fast the run goes, and may change on resuming"
    LOCATION = "says where something is; its content is fingerprinted instead"
    LATER = "is at its default, which is how runs behaved before the setting existed"


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _as_mapping(value: Any) -> Any:
    if not isinstance(value, str | list | tuple):
        return value
    pairs = [str(pair).partition("=") for pair in _as_list(value)]
    for key, sign, _ in pairs:
        if not key or not sign:
            raise ValueError("write it as KEY=VALUE")
    return {key.strip(): text for key, _, text in pairs}


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_share(value: Any) -> Any:
    if isinstance(value, str) and value.endswith("%"):
        # From 1 up a number is a count, so 100% is kept as the largest share below it.
        return min(float(value[:-1]) / 100, 1 - 1e-12)
    return value


Repeated = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
Pairs = Annotated[dict[str, T], BeforeValidator(_as_mapping)]
Location = Annotated[str, StringConstraints(min_length=1), BeforeValidator(_as_text)]


# Its value keeps the password; its repr and its JSON do not.
BlocklistLocation = Annotated[
    Location, AfterValidator(DiscreetText), PlainSerializer(shown, str, when_used="json")
]


def holds_credentials(location: str) -> bool:
    return bool(_CREDENTIALS.match(location))


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def role_of(field: FieldInfo) -> Role | None:
    return next((item for item in field.metadata if isinstance(item, Role)), None)


class Settings(BaseModel):
    """Frozen settings that refuse unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )

    @classmethod
    def field_named(cls, name: str) -> Any:
        """The field, to reuse in another class with the same flag, role and help."""
        return cls.model_fields[name]

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check the values, and raise an InputError that names the flag of each wrong one."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [cls._explain(problem) for problem in error.errors()]
            raise InputError("\n".join(problems)) from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        message = str(problem["msg"]).removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            hint = did_you_mean(name, cls.model_fields) or " --help lists the settings."
            return f"'{name}' is not a setting.{hint}"
        if problem["type"] == "missing":
            return f"{flag_of(name)} is required. {cls.model_fields[name].description}"
        given = repr(problem["input"])
        # Either may hold a secret.
        given = "that" if name.endswith("extra_body") or _CREDENTIALS.search(given) else given
        return f"{flag_of(name)} cannot be {given}: {message[0].lower()}{message[1:]}."

    def is_changed(self, name: str) -> bool:
        """Whether the setting differs from its default."""
        return bool(getattr(self, name) != type(self).model_fields[name].default)

    def identity(self) -> dict[str, Any]:
        """The settings that decide the results."""
        fields = type(self).model_fields
        names = {
            name
            for name, field in fields.items()
            if role_of(field) is None or (role_of(field) is Role.LATER and self.is_changed(name))
        }
        return self.model_dump(mode="json", include=names)


class SourceSettings(Settings):
    """Where the data is, and how to read it."""

    data: Annotated[Location, Flag("DATA", ("-d",)), Role.LOCATION] = Field(
        description="A file, folder, glob, object-store URL, hub data set or example:NAME."
    )
    column: Annotated[Pairs[str], Flag("FIELD=NAME"), Role.LOCATION] = Field(
        default={}, description="Name the column that holds a field, as in text=body."
    )
    data_config: Annotated[str | None, Flag("NAME"), Role.LOCATION] = Field(
        default=None, description="The configuration of a hub data set."
    )
    split: Annotated[str | None, Flag("NAME"), Role.LOCATION] = Field(
        default=None, description="The split of a hub data set."
    )
    encoding: Annotated[str | None, Flag("NAME"), Role.LOCATION] = Field(
        default=None, description="The files' text encoding, if evalray guesses it wrongly."
    )
    detokenize: Annotated[bool, Role.LOCATION] = Field(
        default=False, description="Tidy Treebank spacing in the data, as in -LRB- CNN -RRB- It 's."
    )

    @property
    def source(self) -> Source:
        """The data, as the readers of `evalray.data` take it."""
        reading = (self.column, self.data_config, self.split, self.encoding, self.detokenize)
        return Source(self.data, *reading)


class RunSettings(SourceSettings):
    """The settings of every run: its data, its folder, its gates and where it is computed.

    A suite's settings extend this class. Each field becomes a flag with the field's description as
    its help, and is part of the run's fingerprint unless it is annotated with a `Role`.
    """

    # The settings that name data, alone or as NAME=DATA.
    data_settings: ClassVar[tuple[str, ...]] = ("data",)

    limit: Annotated[int | None, Flag("N", ("-n",))] = Field(
        default=None, ge=1, description="Read only this many rows of the data."
    )
    offset: Annotated[int, Flag("N")] = Field(
        default=0, ge=0, description="Skip this many rows of the data first."
    )
    output: Annotated[Location | None, Flag("RUN", ("-o",)), Role.OPERATIONAL] = Field(
        default=None,
        description="The run folder; by default runs/SUITE-FINGERPRINT. "
        "The same command resumes it.",
    )
    overwrite: Annotated[bool, Role.OPERATIONAL] = Field(
        default=False, description="Replace the run that is already in the folder."
    )
    reuse: Annotated[Repeated[Location], Flag("RUN"), Role.OPERATIONAL] = Field(
        default=(),
        description="Take from this earlier run each sample whose model, row, method and decoding "
        "are the same.",
    )
    dry_run: Annotated[bool, Role.OPERATIONAL] = Field(
        default=False,
        description="Check the input and show the size of the run, without loading any weights.",
    )
    retry_failed: Annotated[bool, Role.OPERATIONAL] = Field(
        default=False, description="When resuming, also compute the failed rows again."
    )
    max_errors: Annotated[float, BeforeValidator(_as_share), Flag("N|P%"), Role.OPERATIONAL] = (
        Field(
            default=0.1,
            ge=0,
            description="Exit with 1 if too many samples fail. 0.05 or 5% allows that share of "
            "each group, and 20 allows 20 in total.",
        )
    )
    fail_if: Annotated[Repeated[str], Flag("GATE"), Role.OPERATIONAL] = Field(
        default=(),
        description="Exit with 3 if this is true, as in 'lcs_word > 20' or 'GROUP/NAME > 20'.",
    )
    # Not saved with the run: it is about this one command.
    junit: Annotated[Location | None, Flag("FILE"), Role.OPERATIONAL] = Field(
        default=None,
        exclude=True,
        description="Write each gate to this file as a JUnit test case, for a CI system to show.",
    )
    executor: Annotated[Literal["ray", "inline"], Role.OPERATIONAL] = Field(
        default="ray", description="Run on Ray, or as a plain loop in this process."
    )
    address: Annotated[str | None, Flag("HOST:PORT"), Role.OPERATIONAL] = Field(
        default=None,
        description="The Ray cluster to join; by default RAY_ADDRESS, or else a private local one.",
    )
    metric_workers: Annotated[int | None, Flag("N"), Role.OPERATIONAL] = Field(
        default=None, ge=1, description="The number of CPU workers that compute metrics."
    )
    shard_size: Annotated[int | None, Flag("ROWS"), Role.OPERATIONAL] = Field(
        default=None,
        ge=1,
        le=10_000,
        description="The number of input rows that are saved together. A resumed run keeps the "
        "value that it began with.",
    )

    def data_locations(self, *names: str) -> list[str]:
        """What these data settings, or all, may name: each value, and what follows its NAME=."""
        settings = (getattr(self, name) or () for name in names or self.data_settings)
        given = [one for setting in settings for one in _as_list(setting)]
        return list(filter(None, [*given, *(one.partition("=")[2] for one in given)]))

    @model_validator(mode="after")
    def _refuse_credentials(self) -> Self:
        for name in (*self.data_settings, "reuse"):
            if any(map(holds_credentials, self.data_locations(name))):
                raise ValueError(
                    f"{flag_of(name)} holds credentials, and settings are saved with the run. "
                    "Give them in the environment instead, as in AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY."
                )
        return self
