"""A stage on its way to the workers, with the files and modules that it needs there."""

import io
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from evalray._util.files import WorkerFile
from evalray.errors import InputError
from evalray.execution.cargo import DriverFiles, FileSnapshot
from evalray.execution.imports import own_modules
from evalray.models.checkpoint import Repository
from evalray.models.hub import content_revision
from evalray.suites.base import Stage

_ADVICE = (
    "Put it on storage that every node sees at that path, copy it to each node, or name a model "
    "on the Hugging Face hub."
)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.cargo: list[FileSnapshot] = []
        self.models: set[Repository] = set()
        self.modules: set[str] = set()

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, WorkerFile):
            self.cargo.append(FileSnapshot.of(item))
            return len(self.cargo) - 1
        if isinstance(item, Repository) and item.pin is None:
            self.models.add(item)
        elif isinstance(item, ModuleType):
            self.modules.add(item.__name__)
        elif isinstance(item, type | FunctionType):
            self.modules.add(item.__module__ or "")
        return None


class _Unpacker(pickle.Unpickler):
    def __init__(self, content: bytes, paths: list[Path]) -> None:
        super().__init__(io.BytesIO(content))
        self._paths = paths

    def persistent_load(self, index: int) -> Path:
        return self._paths[index]


@dataclass(frozen=True)
class SerializedStage:
    content: bytes
    cargo: tuple[FileSnapshot, ...]
    modules: tuple[FileSnapshot, ...]
    # Local folders of weights. They are too large to send through the driver.
    models: frozenset[Repository]

    @classmethod
    def of(cls, stage: Stage) -> "SerializedStage":
        content = io.BytesIO()
        packer = _Packer(content)
        packer.dump(stage)
        modules = tuple(map(FileSnapshot.of, own_modules(packer.modules)))
        return cls(content.getvalue(), tuple(packer.cargo), modules, frozenset(packer.models))

    @property
    def files(self) -> list[Path]:
        return [file.path for cargo in (*self.cargo, *self.modules) for file in cargo.files]

    def check_models(self, host: str) -> None:
        for model in self.models:
            folder = Path(model.location)
            try:
                found = folder.is_dir() and content_revision(model.location, folder)
            except (InputError, OSError):
                found = False
            if found != model.revision:
                problem = "sees other files in" if found else "cannot see"
                raise InputError(f"The node {host} {problem} the model folder {folder}. {_ADVICE}")

    def open(self, driver: DriverFiles) -> Stage:
        for modules in self.modules:
            folder = modules.obtain(driver)
            if folder != modules.path:
                # Ahead of any other version that this node has.
                sys.path.insert(0, str(folder))
            elif str(folder) not in sys.path:
                sys.path.append(str(folder))
        stage: Stage = _Unpacker(self.content, [one.obtain(driver) for one in self.cargo]).load()
        return stage
