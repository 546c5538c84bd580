"""`--junit FILE`: a command's gates as test cases, in the XML that CI systems show.

A command runs inside `recording`, names the file with `write_to` as soon as it knows it, and hands
its gates to `record`.
"""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from evalray._util.files import atomic_write
from evalray._util.terminal import printable
from evalray.errors import EvalrayError, GateError, InputError, describe

# Other output of a command may be about to take such a name.
_OTHER_FILES = (".html", ".md", ".json", ".jsonl", ".csv", ".parquet", ".yaml")
# With what `printable` spells out, these are all that XML cannot hold.
_NOT_CHARACTERS = {0xFFFE: "\\ufffe", 0xFFFF: "\\uffff"}


@dataclass(frozen=True)
class Case:
    """CI systems follow a case from build to build by its `subject` and `name`."""

    subject: str
    name: str
    status: Literal["passed", "failure", "error", "skipped"]
    message: str


@dataclass
class _Record:
    path: Path | None = None
    is_asked: bool = False
    cases: list[Case] = field(default_factory=list)


_current: ContextVar[_Record | None] = ContextVar("junit", default=None)


@contextmanager
def recording() -> Iterator[None]:
    """However the block ends, the file that `write_to` named says so."""
    token, began = _current.set(own := _Record()), time.monotonic()
    try:
        yield
    except BaseException as error:
        status: Literal["failure", "error"] = "failure" if isinstance(error, GateError) else "error"
        if all(case.status != status for case in own.cases):
            own.cases.append(_of_command(status, _reason(error)))
        raise
    finally:
        _current.reset(token)
        if own.path:
            cases = own.cases or [_of_command("skipped", "No gate was checked.")]
            _write(own.path, cases, time.monotonic() - began)


def write_to(file: object) -> None:
    """Check the file, and replace what it held at once. The first one that is named counts."""
    own = _current.get()
    if own is None or own.is_asked or file is None:
        return
    own.is_asked = True
    path = _checked(file)
    # A command that is killed must not leave an earlier one's passes behind.
    _write(path, [_of_command("error", "evalray has not finished. It may have been killed.")], 0)
    own.path = path


def record(cases: Iterable[Case]) -> None:
    if (own := _current.get()) and own.path:
        own.cases += cases


def not_gated(subject: str, flag: str = "--fail-if") -> Case:
    """Without a gate, nothing has passed."""
    return Case(subject, "Gates", "skipped", f"Not gated. {flag} sets a gate on the results.")


def _of_command(status: Literal["failure", "error", "skipped"], message: str) -> Case:
    return Case("command", "The command finishes", status, message)


def _reason(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "The command was interrupted."
    return str(error) if isinstance(error, EvalrayError) else describe(error)


def _checked(file: object) -> Path:
    advice = "Give a file on this machine, such as gates.xml."
    if not isinstance(file, str | os.PathLike) or not str(file).strip("-") or "://" in str(file):
        raise InputError(f"--junit cannot write there. {advice}")
    try:
        path = Path(file).expanduser().resolve()
        if str(file).endswith("/") or (path.exists() and not path.is_file()):
            raise InputError(f"--junit {file} is not a file. {advice}")
        if path.suffix.lower() in _OTHER_FILES:
            raise InputError(f"--junit {file} would hold XML, not {path.suffix}. {advice}")
        if path.exists() and path.stat().st_size:
            with path.open("rb") as earlier:
                if b"<testsuite" not in earlier.read(1024):
                    raise InputError(f"--junit {file} is not a JUnit file. Give another name.")
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"--junit {file} cannot be used ({describe(error)}). {advice}") from None
    return path


def _write(path: Path, cases: Sequence[Case], seconds: float) -> None:
    cases = list(dict.fromkeys(cases))
    counts = Counter(case.status for case in cases)
    totals = {
        "name": "evalray",
        "tests": str(len(cases)),
        "failures": str(counts["failure"]),
        "errors": str(counts["error"]),
        "time": f"{seconds:.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, skipped=str(counts["skipped"]))
    for case in cases:
        subject, name, text = (
            printable(one).translate(_NOT_CHARACTERS)
            for one in (case.subject, case.name, case.message)
        )
        element = ElementTree.SubElement(
            suite, "testcase", classname=f"evalray.{subject}", name=name, time="0"
        )
        # Readers show the attribute as a heading, and the text under it.
        if case.status == "passed":
            ElementTree.SubElement(element, "system-out").text = text
        else:
            first = text.partition("\n")[0]
            ElementTree.SubElement(element, case.status, message=first).text = text
    ElementTree.indent(root)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft:
            draft.write_bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n")
    except OSError as error:
        raise InputError(f"Cannot write --junit {path}: {error.strerror}. Give another.") from None
