"""The output folder: the model at the top once it is whole, and all else under `training/`."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from evalray._util.files import atomic_write
from evalray.errors import InputError
from evalray.models.checkpoint import Checkpoint
from evalray.runs import Manifest, RunFolder
from evalray.runs.writer import FolderWriter

# Without these, nothing takes the folder for a model. They go first and arrive last.
CONFIGS = ("config.json", "adapter_config.json")
_MODEL_FILES = (
    *CONFIGS,
    *("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin*", "adapter_model.bin"),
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


class TrainingWriter(FolderWriter):
    """Takes a folder for a training, and resumes the training if the folder holds it."""

    def __init__(self, folder: TrainingFolder, manifest: Manifest, overwrite: bool) -> None:
        super().__init__(folder.manifest_path, manifest, overwrite)
        self.folder = folder

    def __enter__(self) -> Self:
        # Before the lock, which would leave a file in a stranger's folder.
        if self._read_manifest() is None:
            self._refuse_strangers()
        return super().__enter__()

    def finish(self) -> None:
        self._mark_finished()
        self.folder.remove_checkpoints()
        shutil.rmtree(self.folder.scratch, ignore_errors=True)

    def _take_over(self) -> None:
        folder = self.folder
        if self._overwrite:
            folder.remove_checkpoints()
        elif saved := self._read_manifest():
            has_model = bool(self._files(*CONFIGS))
            # A start that failed before its first step left nothing worth keeping.
            if has_model or folder.saved_steps() or folder.last_good.exists():
                self._refuse_another("training", folder.path, saved)
            if not any(saved.differences(self.manifest)):
                self.manifest = saved
            if saved.status == "finished" and has_model:
                return
            # The scratch folder is gone only if no model of ours was on its way in.
            if not (folder.scratch / "model").exists():
                self._refuse_model()
        # An old model would pass for the new one until that is saved.
        for path in self._files(*_MODEL_FILES):
            path.unlink()
        for path in (folder.scratch, folder.last_good):
            shutil.rmtree(path, ignore_errors=True)
        folder.scratch.mkdir()
        folder.rewind_log()
        self._mark_running()

    def _read_manifest(self) -> Manifest | None:
        if not (path := self.folder.manifest_path).exists():
            return None
        try:
            return Manifest.model_validate_json(path.read_bytes())
        except ValueError:
            raise InputError(
                f"{path} is damaged, or not evalray's. Move {path.parent} away, or give another -o."
            ) from None

    def _refuse_strangers(self) -> None:
        path, training = self.folder.path, self.folder.training
        if training.is_file() or any(training.glob("[!.]*")):
            raise InputError(f"{training} is not from evalray. Move it, or give another -o.")
        # Its files would count among the model's, and change them with every report.
        if RunFolder(path).saved_shards():
            raise InputError(f"'{path}' holds a run of a suite. Give another -o.")
        if not self._overwrite:
            self._refuse_model()

    def _refuse_model(self) -> None:
        if found := self._files(*_MODEL_FILES):
            raise InputError(
                f"'{self.folder.path}' holds another model, or a part of one ({found[0].name}). "
                "Give another -o, or pass --overwrite to replace it."
            )

    def _files(self, *patterns: str) -> list[Path]:
        return list(dict.fromkeys(p for one in patterns for p in self.folder.path.glob(one)))
