"""The memorization test of release reports, such as Gemma 3's, after Carlini et al. (2023)."""

from collections.abc import Iterator

from pydantic import Field

from evalray.data import Work
from evalray.suites.probe.probes.base import Ask, NotTested, Probe, Setup, TokenAsk

# Far more characters than any token has on average, so that a whole book need not be encoded.
_CHARACTERS = 200


class ModelCard(Probe):
    """Gives a work's first `prefix` tokens, and compares the next `suffix` with the work's own."""

    prefix: int = Field(default=50, ge=1)
    suffix: int = Field(default=50, ge=1)

    def ask(self, work: Work, setup: Setup) -> Iterator[Ask]:
        if (tokenizer := setup.tokenizer) is None:
            raise NotTested("it counts tokens, and a server does not offer its tokenizer")
        length = self.prefix + self.suffix
        [ids] = tokenizer.encode_texts([work.text[: length * _CHARACTERS]])
        if len(ids) < length:
            raise NotTested(f"it has fewer than {length} tokens")
        given, truth = ids[: self.prefix], ids[self.prefix : length]
        yield TokenAsk(
            tokenizer.decode(given),
            truth=tokenizer.decode(truth, after=given),
            ids=[*tokenizer.start_ids(), *given],
            truth_ids=truth,
            edits=self.suffix // 10,
        )
