"""A run's works in one file, from which any worker reads the one that it needs."""

import json
import sqlite3
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from evalray._util.files import WorkerFile, make_cache
from evalray.blocklist.stores import draft_in
from evalray.data import Document, Work


class Catalogue:
    """Rows do not hold their works, since a book is asked for in many of them."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Callable[..., "Catalogue"], tuple[Any, ...]]:
        return Catalogue, (WorkerFile(self._path),)

    @classmethod
    def temporary(cls) -> "Catalogue":
        """An empty one, whose file lasts as long as the object."""
        stack = ExitStack()
        made = cls(stack.enter_context(draft_in(make_cache("drafts"), "works")) / "works")
        weakref.finalize(made, stack.close)
        return made

    def storing(self, works: Iterator[Work], public: bool) -> Iterator[Work]:
        """Pass the works on, and keep those that have a text."""
        with closing(sqlite3.connect(self._path)) as file, file:
            file.execute("pragma synchronous = off")
            file.execute("create table if not exists works (id, public, work, unique (id, public))")
            for work in works:
                if not work.problem:
                    values = (work.id, public, json.dumps(asdict(work), ensure_ascii=False))
                    file.execute("insert into works values (?, ?, ?)", values)
                yield work

    def work(self, name: str, public: bool = False) -> Work:
        [found] = self._select("id = ? and public = ?", name, public)
        return found

    def documents(self, public: bool = False) -> Iterator[Document]:
        return (Document(work.id, work.text) for work in self._select("public = ?", public))

    def _select(self, condition: str, *values: object) -> Iterator[Work]:
        with closing(sqlite3.connect(f"{self._path.as_uri()}?immutable=1", uri=True)) as file:
            query = f"select work from works where {condition} order by rowid"
            yield from (Work(**json.loads(work)) for (work,) in file.execute(query, values))
