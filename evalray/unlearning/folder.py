"""The output folder: the model at the top once it is whole, and all else under `training/`."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from evalray._util.files import atomic_write
from evalray.errors import InputError
from evalray.models.checkpoint import Checkpoint
from evalray.runs import RunFolder
from evalray.runs.manifest import Manifest, now
from evalray.runs.writer import holds_another, unwritable

# Without these, nothing takes the folder for a model. They go first and arrive last.
CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = ("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin*", "adapter_model.bin")
_COMPANIONS = (
    *("generation_config.json", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
)


@dataclass(frozen=True)
class LoggedStep:
    """A line of the log. The losses are those before the step, and steps count from 1."""

    step: int
    learning_rate: float
    loss: float
    gradient_norm: float
    # Of each side of the batch, in nats per token.
    cross_entropy: dict[str, float]


class TrainingFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.training = path / "training"
        self.manifest_path = self.training / "manifest.json"
        self.log_path = self.training / "losses.jsonl"
        self.last_good = self.training / "last-good"
        # For what is not whole yet. Nothing in it outlives the next start.
        self.scratch = self.training / ".scratch"

    def checkpoint(self, step: int) -> Path:
        return self.training / f"checkpoint-{step}"

    def saved_steps(self) -> list[int]:
        numbers = (path.name.partition("-")[2] for path in self.training.glob("checkpoint-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def remove_checkpoints(self, keep: int | None = None) -> None:
        for step in self.saved_steps():
            if step != keep:
                # Moved first, so that a crash leaves no half of one to resume from.
                self.scratch.mkdir(exist_ok=True)
                shutil.rmtree(self.checkpoint(step).rename(self.scratch / f"old-{step}"))

    def read_log(self) -> list[LoggedStep]:
        """A last line that is still being written is left out."""
        text = self.log_path.read_text("utf-8") if self.log_path.exists() else ""
        return [LoggedStep(**json.loads(line)) for line in text.split("\n")[:-1]]

    def append_to_log(self, step: LoggedStep) -> None:
        with self.log_path.open("a", encoding="utf-8") as log:
            log.write(json.dumps(asdict(step)) + "\n")

    def rewind_log(self) -> None:
        """The steps since the last checkpoint are taken again."""
        saved = max(self.saved_steps(), default=0)
        lines = self.log_path.read_bytes().splitlines(True) if self.log_path.exists() else []
        with atomic_write(self.log_path) as draft:
            draft.write_bytes(b"".join(lines[:saved]))

    def refuse_source(self, source: Checkpoint) -> None:
        """Even --overwrite cannot have it: resuming and the frozen model need it as it was."""
        for repository in filter(None, (source.weights, source.adapter)):
            location = Path(repository.location)
            if location == self.path.resolve() or location.is_relative_to(self.training.resolve()):
                raise InputError(
                    f"'{self.path}' holds the model that the training starts from. Give another -o."
                )

    @contextmanager
    def claim(self, manifest: Manifest, overwrite: bool) -> Iterator[Manifest]:
        """Take the folder, and yield its manifest: the saved one, if it holds this training."""
        if self._read_manifest() is None:
            self._refuse_strangers(overwrite)
        lock = FileLock(self.training / ".lock", blocking=False)
        try:
            self.training.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another training is writing to '{self.path}'. Wait for it, or give another -o."
            ) from None
        except OSError as error:
            raise unwritable(self.path, error.strerror) from None
        try:
            if overwrite:
                self.remove_checkpoints()
            elif saved := self._read_manifest():
                manifest = self._resume(saved, manifest)
            if manifest.status == "finished":
                yield manifest
            else:
                with self._running(manifest):
                    yield manifest
        finally:
            lock.release()

    def _read_manifest(self) -> Manifest | None:
        if not self.manifest_path.exists():
            return None
        try:
            return Manifest.model_validate_json(self.manifest_path.read_bytes())
        except ValueError:
            raise InputError(
                f"{self.manifest_path} is damaged, or not evalray's. "
                f"Move {self.training} away, or give another -o."
            ) from None

    def _resume(self, saved: Manifest, manifest: Manifest) -> Manifest:
        has_model = any((self.path / name).exists() for name in CONFIGS)
        differences = list(saved.differences(manifest))
        # A start that failed before its first step left nothing worth keeping.
        if differences and (has_model or self.saved_steps() or self.last_good.exists()):
            raise holds_another("training", self.path, differences)
        if saved.status == "finished" and has_model:
            return saved
        # The scratch folder is gone only if no model of ours was on its way in.
        if not (self.scratch / "model").exists():
            self._refuse_model()
        return manifest if differences else saved.model_copy(update={"status": "running"})

    @contextmanager
    def _running(self, manifest: Manifest) -> Iterator[None]:
        started = time.monotonic()
        # An old model would pass for the new one until that is saved.
        for path in self._files(*CONFIGS, *_WEIGHTS, *_COMPANIONS):
            path.unlink()
        for folder in (self.scratch, self.last_good):
            shutil.rmtree(folder, ignore_errors=True)
        self.scratch.mkdir()
        self.rewind_log()
        self._save(manifest)
        try:
            yield
            manifest.status, manifest.timings.finished = "finished", now()
        except BaseException as error:
            manifest.status = "failed" if isinstance(error, Exception) else "interrupted"
            raise
        finally:
            manifest.timings.seconds += round(time.monotonic() - started, 2)
            self._save(manifest)
        self.remove_checkpoints()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _refuse_strangers(self, overwrite: bool) -> None:
        if self.training.is_file() or any(self.training.glob("[!.]*")):
            raise InputError(f"{self.training} is not from evalray. Move it, or give another -o.")
        # Its files would count among the model's, and change them with every report.
        if RunFolder(self.path).saved_shards():
            raise InputError(f"'{self.path}' holds a run of a suite. Give another -o.")
        if not overwrite:
            self._refuse_model()

    def _refuse_model(self) -> None:
        if found := self._files(*CONFIGS, *_WEIGHTS, *_COMPANIONS):
            raise InputError(
                f"'{self.path}' holds another model, or a part of one ({found[0].name}). "
                "Give another -o, or pass --overwrite to replace it."
            )

    def _files(self, *patterns: str) -> list[Path]:
        return list(dict.fromkeys(p for pattern in patterns for p in self.path.glob(pattern)))

    def _save(self, manifest: Manifest) -> None:
        with atomic_write(self.manifest_path) as draft:
            draft.write_text(manifest.model_dump_json(indent=2) + "\n", "utf-8")
