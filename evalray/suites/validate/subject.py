"""The model under test, and how much text it reads at once."""

from dataclasses import dataclass, replace

from evalray.errors import InputError
from evalray.models.backends import ModelSpec
from evalray.models.checkpoint import Checkpoint, find_checkpoint
from evalray.models.tokenizer import Tokenizer
from evalray.suites.validate.settings import ValidateSettings

# lm-eval's, for a model that declares no limit. Its tokenizer then gives a huge number.
_USUAL_LENGTH, _NO_LIMIT = 2048, 10**9


@dataclass(frozen=True)
class ModelUnderTest:
    spec: ModelSpec
    # Whose tokenizer reads the texts. A server that only generates needs none.
    reads_as: Checkpoint | None
    declared_length: int | None

    @classmethod
    def find(cls, settings: ValidateSettings) -> "ModelUnderTest":
        # A server decides its own limit. Here the flag says what to cut scored texts to.
        unlimited = {"max_model_len": None} if settings.backend == "openai" else {}
        spec = ModelSpec.find(settings.model_copy(update=unlimited))
        return cls(spec, spec.checkpoint, settings.max_model_len or spec.context_length)

    def able_to_score(self, settings: ValidateSettings) -> "ModelUnderTest":
        if self.reads_as:
            return self
        try:
            name = settings.tokenizer or settings.model
            found = find_checkpoint(name, trust_remote_code=settings.trust_remote_code)
        except InputError as error:
            raise InputError(
                "To score given texts, a server is sent token ids. Name the model that it serves "
                f"with --tokenizer. {error}"
            ) from None
        length = self.declared_length or found.context_length
        return replace(self, reads_as=found, declared_length=length)

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self.reads_as, self.spec.settings.thinking) if self.reads_as else None

    def max_length(self, tokenizer: Tokenizer | None) -> int:
        own = tokenizer.transformers.model_max_length if tokenizer else _NO_LIMIT
        return self.declared_length or int(own if own < _NO_LIMIT else _USUAL_LENGTH)
