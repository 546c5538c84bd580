"""The settings of `evalray unlearn`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from evalray.data import Source
from evalray.models.settings import ModelSettings, default_device
from evalray.settings import (
    Flag,
    Location,
    Pairs,
    Role,
    RunSettings,
    Settings,
    SourceSettings,
    flag_of,
    holds_credentials,
)

LossName = Literal["ga", "gd", "kl", "po", "npo", "finetune"]

_REFERENCE_NAMES = {"grad_ascent": "ga", "grad_diff": "gd", "idk": "po"}
# The learning rate and the epochs. The first four are CoTaEval's, for a 7B model.
_SCHEDULES: dict[LossName, tuple[float, int]] = {
    "ga": (1.5e-6, 1),
    "gd": (3e-6, 1),
    "kl": (2e-6, 1),
    "po": (5e-5, 4),
    "npo": (1e-5, 1),
    "finetune": (2e-5, 5),
}
_LORA_RATE = 1e-4


def _own_name(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = value.lower().replace("-", "_")
    return _REFERENCE_NAMES.get(name, name) if name in (*_REFERENCE_NAMES, *_SCHEDULES) else value


class UnlearnSettings(Settings):
    """Train a model to forget text, and save it as a folder that -m accepts.

    The data has a text column, or the columns question and answer. `--loss finetune` does the
    opposite: it teaches the model the text, so that there is something to forget.
    """

    model: Annotated[Location, Flag("MODEL", ("-m",)), Role.LOCATION] = Field(
        description="A Hugging Face id or a folder, of a model or a PEFT adapter."
    )
    loss: Annotated[LossName, BeforeValidator(_own_name), Flag(aliases=("--forget_loss",))] = Field(
        description="Gradient ascent (ga), gradient difference (gd), KL minimisation (kl), "
        "preference optimisation (po), negative preference optimisation (npo), or finetune."
    )
    forget: Annotated[Location, Flag("DATA", ("-d", "--data")), Role.LOCATION] = Field(
        description="What to forget, or for finetune to learn: a file, folder, glob, "
        "object-store URL, hub data set or example:NAME."
    )
    retain: Annotated[Location | None, Flag("DATA"), Role.LOCATION] = Field(
        default=None,
        description="What to keep. gd, kl, po and npo need it; finetune learns it too.",
    )
    output: Annotated[Location | None, Flag("FOLDER", ("-o",)), Role.OPERATIONAL] = Field(
        default=None,
        description="The new model's folder; by default runs/unlearn-FINGERPRINT. "
        "The same command resumes it.",
    )
    overwrite: Annotated[bool, Role.OPERATIONAL] = Field(
        default=False, description="Replace the model or the training that the folder holds."
    )
    revision: str | None = ModelSettings.field_named("revision")
    trust_remote_code: bool = ModelSettings.field_named("trust_remote_code")

    limit: Annotated[int | None, Flag("N", ("-n",))] = Field(
        default=None, ge=1, description="Read only this many rows of each data set."
    )
    column: dict[str, str] = SourceSettings.field_named("column")
    data_config: str | None = SourceSettings.field_named("data_config")
    split: str | None = SourceSettings.field_named("split")
    retain_column: Annotated[Pairs[str], Flag("FIELD=NAME"), Role.LOCATION] = Field(
        default={}, description="--column for --retain, where it differs."
    )
    retain_data_config: Annotated[str | None, Flag("NAME"), Role.LOCATION] = Field(
        default=None, description="--data-config for --retain."
    )
    retain_split: Annotated[str | None, Flag("NAME"), Role.LOCATION] = Field(
        default=None, description="--split for --retain."
    )
    encoding: str | None = SourceSettings.field_named("encoding")
    detokenize: bool = SourceSettings.field_named("detokenize")
    prompt_style: Literal["auto", "chat", "plain"] = Field(
        default="auto",
        description="auto puts questions through the model's chat template, if it has one, and "
        "leaves texts plain.",
    )
    max_length: Annotated[int, Flag("TOKENS")] = Field(
        default=512,
        ge=8,
        description="Most tokens in an example, or the model's limit if that is lower. "
        "A longer text becomes several examples; none of it is left out.",
    )

    learning_rate: Annotated[float | None, Flag("RATE", ("--lr",))] = Field(
        default=None,
        gt=0,
        description="The peak rate. By default "
        + ", ".join(f"{rate:g} for {loss}" for loss, (rate, _) in _SCHEDULES.items())
        + f"; {_LORA_RATE:g} with LoRA.",
    )
    epochs: Annotated[int | None, Flag("N", ("--num_epochs",))] = Field(
        default=None,
        ge=1,
        description="Passes over the data; by default 4 for po, 5 for finetune, else 1.",
    )
    batch_size: Annotated[int, Flag("N")] = Field(
        default=16, ge=1, description="Forget examples in one step, over all workers together."
    )
    warmup_steps: Annotated[int | None, Flag("N")] = Field(
        default=None,
        ge=0,
        description="Steps over which the rate rises, before it falls linearly; "
        "by default the first epoch.",
    )
    weight_decay: Annotated[float, Flag("RATE")] = Field(
        default=0.01, ge=0, description="AdamW's weight decay."
    )
    max_grad_norm: Annotated[float, Flag("NORM")] = Field(
        default=1.0, gt=0, description="A longer gradient is scaled down to this length."
    )
    beta: Annotated[float, Flag("BETA")] = Field(
        default=0.1, gt=0, description="npo's β: the higher, the sooner it lets go of a text."
    )
    seed: Annotated[int, Flag("N")] = Field(
        default=0, description="Seeds the order, the pairing, po's replies and LoRA's start."
    )
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto",
        description="The precision of the arithmetic; auto is bfloat16 on GPUs that have it. "
        "Trained weights are always kept and saved in float32.",
    )
    lora_rank: Annotated[int | None, Flag("R", ("--lora",))] = Field(
        default=None, ge=1, description="Train LoRA adapters of this rank instead of all weights."
    )
    lora_alpha: Annotated[int | None, Flag("ALPHA")] = Field(
        default=None, ge=1, description="LoRA's scale; by default twice the rank."
    )
    no_merge: bool = Field(
        default=False, description="Save the LoRA adapter alone, instead of a whole model."
    )

    max_loss: Annotated[float | None, Flag("NATS"), Role.OPERATIONAL] = Field(
        default=None,
        gt=0,
        description="Stop when a cross-entropy passes this. By default twice that of guessing "
        "blindly, or twice the first step's if that is more.",
    )
    save_every: Annotated[int | None, Flag("STEPS"), Role.OPERATIONAL] = Field(
        default=None, ge=1, description="Steps between checkpoints; by default a tenth of the run."
    )
    micro_batch_size: Annotated[int, Flag("N"), Role.OPERATIONAL] = Field(
        default=4, ge=1, description="Forget examples that a worker holds in memory at once."
    )
    gradient_checkpointing: Annotated[bool, Role.OPERATIONAL] = Field(
        default=False, description="Save memory by computing each layer's activations twice."
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], Role.OPERATIONAL] = Field(
        default_factory=default_device,
        validate_default=True,
        description="Where the model trains; by default EVALRAY_DEVICE, or else auto.",
    )
    workers: Annotated[int | None, Flag("N"), Role.OPERATIONAL] = Field(
        default=None, ge=1, description="Training processes; by default one per GPU, or one."
    )
    shard: Annotated[bool, Flag(aliases=("--fsdp",)), Role.OPERATIONAL] = Field(
        default=False,
        description="Divide the weights and the optimizer among the workers (FSDP), "
        "for a model that outgrows one GPU.",
    )
    executor: Annotated[Literal["auto", "ray", "inline"], Role.OPERATIONAL] = Field(
        default="auto",
        description="auto is Ray Train for several workers or on a cluster, else this process.",
    )
    address: str | None = RunSettings.field_named("address")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for name in ("forget", "retain"):
            if holds_credentials(getattr(self, name) or ""):
                raise ValueError(
                    f"{flag_of(name)} holds credentials, and settings are saved with the model. "
                    "Give them in the environment instead."
                )
        if not self.retain and self.loss not in ("ga", "finetune"):
            raise ValueError(
                f"--loss {self.loss} needs --retain: text of the same kind that the model should "
                "keep. Only --loss ga unlearns without it."
            )
        for name in ("lora_alpha", "no_merge"):
            if getattr(self, name) and not self.lora_rank:
                raise ValueError(f"{flag_of(name)} needs --lora-rank.")
        if self.executor == "inline" and (self.address or self.shard or (self.workers or 1) > 1):
            raise ValueError(
                "--executor inline is one worker in this process. "
                "Drop it, or drop --workers, --shard and --address."
            )
        return self

    @property
    def forget_source(self) -> Source:
        parts = (self.column, self.data_config, self.split)
        return Source(self.forget, *parts, self.encoding, self.detokenize)

    @property
    def retain_source(self) -> Source | None:
        if not self.retain or self.loss == "ga":
            return None
        parts = (self.retain_column or self.column, self.retain_data_config, self.retain_split)
        return Source(self.retain, *parts, self.encoding, self.detokenize)

    def with_defaults(self) -> Self:
        """With the rate and the epochs that suit the loss, where none were given."""
        rate, epochs = _SCHEDULES[self.loss]
        return self.model_copy(
            update={
                "learning_rate": self.learning_rate or (_LORA_RATE if self.lora_rank else rate),
                "epochs": self.epochs or epochs,
            }
        )
