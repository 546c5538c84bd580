"""One registry, and one spelling, for every kind of plug-in.

A plug-in is written as `NAME`, `module:Class` or `path/to/file.py:Class`, and may be followed by
its settings, as in `memfree:n=6,unit=token`. A `NAME` is built in, or an installed package gives it
under the entry point group of its kind, such as `evalray.methods`.
"""

import inspect
import os
import re
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from difflib import get_close_matches
from importlib.metadata import entry_points
from importlib.util import find_spec
from pkgutil import resolve_name
from types import CodeType
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from evalray.errors import InputError, did_you_mean, is_ours
from evalray.own_code import load_plugin

T = TypeVar("T")
ModelT = TypeVar("ModelT", bound=BaseModel)

_OWN_CLASS = re.compile(r"((?:[^=]+\.py|[\w.]+):\w+)(?:[:,](.*))?", re.DOTALL)
# A comma starts a new setting only before `key=`, so that a path may hold commas.
_NEXT_SETTING = re.compile(r",(?=\s*[\w-]+\s*=)")
_CLASS_AT = r":\w+\s*(?:[:,+]|$)"
_FILE_AT = re.compile(rf"\s*([^=:]+\.py){_CLASS_AT}")
_MODULE_AT = re.compile(rf"\s*([^\W\d]\w*)[\w.]*{_CLASS_AT}")
_NAME_AT = re.compile(r"\s*([\w-]+)\s*(:|\+|$)")


class Registry(MutableMapping[str, T]):
    """The plug-ins of one kind, by name. None is imported before it is asked for.

    `registry[name]` takes only a name that is built in or installed, so it is safe for text from a
    run folder or a data file. `find` and `parse` import whatever the text names.

    Args:
        kind: What one is called, such as "method". It also names the flag, `--method`, and the
            entry point group, `evalray.methods`.
        base: The class that a user's plug-in must extend, or its `module:Class`.
        built_in: By name, each of ours as `module:Class`, or the plug-in itself.
        flag: What opens a message about one, for a kind that has no flag.
    """

    def __init__(
        self, kind: str, base: type | str, built_in: Mapping[str, str | T], flag: str = ""
    ) -> None:
        self.kind, self.base, self.built_in = kind, base, dict(built_in)
        self.flag, self.group = flag or f"--{kind}", f"evalray.{kind}s"

    def find(self, spec: str) -> tuple[T, dict[str, str]]:
        """The plug-in that `spec` names, and its settings as they were typed."""
        name, settings = self.split(spec)
        found = self._load(name, name) if ":" in name else self[name]
        values: dict[str, str] = {}
        for pair in _NEXT_SETTING.split(settings) if settings.strip() else []:
            key, sign, value = pair.partition("=")
            key = key.strip().replace("-", "_")
            if not sign:
                raise self.refuse(spec, "write settings as key=value, as in memfree:n=6.")
            if key in values:
                raise self.refuse(spec, f"'{key}' is given twice.")
            values[key] = value.strip()
        return found, values

    def parse(self: "Registry[type[ModelT]]", spec: str) -> ModelT:
        """An instance of a plug-in whose fields are its settings."""
        return self.validate(spec, *self.find(spec))

    def validate(self, spec: str, settings: type[ModelT], values: Mapping[str, Any]) -> ModelT:
        try:
            return settings.model_validate(values)
        except ValidationError as error:
            raise self.refuse(spec, explain(error, settings)) from None
        except UnicodeEncodeError:  # pydantic cannot word an error that quotes them
            raise self.refuse(spec, "a setting holds bytes that are not UTF-8.") from None

    def split(self, spec: str) -> tuple[str, str]:
        """The name or `module:Class`, and the text of the settings. Imports nothing."""
        name, _, settings = spec.strip().partition(":")
        own = _OWN_CLASS.fullmatch(spec.strip())
        return (own[1], own[2] or "") if own and name not in self else (name, settings)

    def split_joined(self, spec: str) -> list[str]:
        """The plug-ins that `+` joins. A `+` in a file's name or a setting's value stays there."""
        specs, start = [], 0
        for plus in re.finditer(r"\+", spec):
            if self._is_joint(spec[start : plus.start()], spec[plus.end() :]):
                specs.append(spec[start : plus.start()].strip())
                start = plus.end()
        return [*specs, spec[start:].strip()]

    def _is_joint(self, before: str, after: str) -> bool:
        if "=" not in before:
            file = _FILE_AT.match(f"{before}+{after}") if ":" not in before else None
            return not file or (before.strip() in self and not _exists(file[1]))
        value = _NEXT_SETTING.split(before)[-1].partition("=")[2].strip()
        if _exists(f"{value}+{_NEXT_SETTING.split(after)[0]}"):
            return False
        if file := _FILE_AT.match(after):
            return "+" not in file[1] or _exists(file[1]) or self._is_named(after)
        module = _MODULE_AT.match(after)
        return self._is_named(after) or bool(module and _is_module(module[1]))

    def _is_named(self, text: str) -> bool:
        """Whether it opens with a name, or with a misspelt one that has settings."""
        name = _NAME_AT.match(text)
        if name and name[2] == ":" and get_close_matches(name[1], self, cutoff=0.8):
            return True
        return bool(name and name[1] in self)

    def refuse(self, spec: str, problem: str) -> InputError:
        # Without the settings, since a mistyped address among them may hold a secret.
        return InputError(f"{self.flag} {self.split(spec)[0]}: {problem}")

    def __getitem__(self, name: str) -> T:
        found: T
        if name in self.built_in:
            ours = self.built_in[name]
            found = resolve_name(ours) if isinstance(ours, str) else ours
        elif target := self._installed().get(name):
            found = self._load(name, target)
        else:
            raise _UnknownNameError(
                f"There is no {self.kind} '{name}'.{did_you_mean(name, self)} Choose from "
                f"{', '.join(self)}, or name your own class as module:Class or file.py:Class."
            )
        return found

    def __setitem__(self, name: str, plugin: T) -> None:
        self.built_in[name] = plugin

    def __delitem__(self, name: str) -> None:
        del self.built_in[name]

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in self._installed()

    def __iter__(self) -> Iterator[str]:
        yield from self.built_in
        yield from (name for name in self._installed() if name not in self.built_in)

    def __len__(self) -> int:
        return len(self.built_in | self._installed())

    def _installed(self) -> dict[str, str]:
        return {point.name: point.value for point in entry_points(group=self.group)}

    def _load(self, name: str, target: str) -> Any:
        """Import and check a user's class."""
        found = load_plugin(target, self.flag)
        base = resolve_name(self.base) if isinstance(self.base, str) else self.base
        if not (isinstance(found, type) and issubclass(found, base)):
            public = f"{base.__module__.removesuffix('.base')}.{base.__name__}"
            raise InputError(f"{self.flag} {name} is not a class that extends {public}.")
        check_hooks(found, base)
        if missing := getattr(found, "__abstractmethods__", ()):
            raise InputError(f"{self.flag} {name} must define {min(missing)}().")
        return found


class _UnknownNameError(InputError, KeyError):
    """A KeyError too, as a mapping's must be, but without that one's quotes around the message."""

    __str__ = InputError.__str__


def _exists(path: str) -> bool:
    # `Path.exists` raises an error for a name that is too long, as a setting's value may be.
    return os.path.exists(path)  # noqa: PTH110


def _is_module(name: str) -> bool:
    if name in sys.modules or _exists(name) or _exists(f"{name}.py"):
        return True
    return find_spec(name) is not None


def explain(error: ValidationError, kind: type[BaseModel]) -> str:
    """The first problem with a plug-in's settings, in words."""
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"it has no setting '{key}'. It takes {', '.join(kind.model_fields) or 'none'}."
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message


def check_hooks(cls: type, base: type) -> None:
    """Refuse a user's class with a misspelt hook, which would silently never be called.

    A method counts as misspelt if its name is nearly a hook's, its class does not define that hook
    too, and no other method uses it. Any other method is the user's own helper.

    Args:
        cls: The class to check.
        base: The class of ours that it extends. The hooks are the public methods of `base`, and of
            our classes between the two.

    Raises:
        InputError: Names the method, and the hook that was probably meant.
    """
    ours = [kind for kind in cls.__mro__ if kind is base or is_ours(kind.__module__)]
    own = [kind for kind in cls.__mro__ if kind not in ours and kind not in base.__mro__]
    hooks = [name for kind in ours for name in _methods(kind) if not name.startswith("_")]
    used = {name for kind in own for code in _methods(kind).values() for name in _names_in(code)}
    for kind in own:
        for name in _methods(kind):
            if name.startswith("_") or name in hooks or name in used or hasattr(base, name):
                continue
            close = get_close_matches(name.lower(), hooks, n=1, cutoff=0.8)
            close += [hook for hook in hooks if sorted(hook) == sorted(name)]
            # As in `adjust_logits`, `allow_token` or `allowed`.
            close += [hook for hook in hooks if re.match(rf"{hook}?(_|e?d$)", name)]
            if close and close[0] not in vars(kind):
                raise InputError(
                    f"{kind.__name__}.{name}() is not a hook of {base.__name__}, so it would never "
                    f"be called. Did you mean '{close[0]}'? If it is a helper of your own, call it "
                    f"_{name}."
                )


def _methods(kind: type) -> dict[str, CodeType]:
    """The code of each function and property in the body of the class."""
    functions: dict[str, Any] = {
        name: getattr(member, "fget", None) or getattr(member, "func", member)
        for name, member in vars(kind).items()
        if inspect.isroutine(member) or isinstance(member, property)
    }
    unwrapped = {name: inspect.unwrap(function) for name, function in functions.items()}
    return {name: one.__code__ for name, one in unwrapped.items() if inspect.isfunction(one)}


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
