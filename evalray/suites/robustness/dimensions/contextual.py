"""Words that a masked language model finds likely in the same place."""

import re
from collections.abc import Sequence
from typing import Any

from evalray.models.pretrained import find_auxiliary
from evalray.suites.robustness.dimensions.auxiliary import MaskedLM, around
from evalray.suites.robustness.dimensions.base import AuxiliaryModels
from evalray.suites.robustness.dimensions.editing import Draft, WordDimension
from evalray.suites.robustness.dimensions.lexicon import antonyms_of, is_negation, resources
from evalray.suites.robustness.dimensions.text import Example

# Each word costs a pass of the model, and a victim seldom reads more than these.
_MOST_WORDS = 400
# In scripts without spaces, a "word" is a whole clause.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")


class Contextual(WordDimension):
    def check(self, corpus: Sequence[str]) -> dict[str, Any]:
        self._checkpoint = find_auxiliary(self.options.masked_lm, "--masked-lm", job="MaskedLM")
        return {"masked_lm": self._checkpoint.revision} | resources("wordnet.tsv.gz", "lemminflect")

    def load(self, toolbox: AuxiliaryModels) -> None:
        self._model = MaskedLM(self._checkpoint, "--masked-lm", toolbox.device, toolbox.threads)

    def candidates_in(self, examples: Sequence[Example]) -> list[list[Sequence[str]]]:
        # A text at a time, so that its neighbours' padding cannot reorder two likely words.
        return list(map(self._propose, examples))

    def _propose(self, example: Example) -> list[Sequence[str]]:
        positions = example.positions if len(example.positions) > 1 else []
        gaps = [at for at in positions if at < _MOST_WORDS and _is_replaceable(example, at)]
        proposed = self._model.fill([around(example, at) for at in gaps])
        found: list[Sequence[str]] = [()] * len(example.words)
        for at, words in zip(gaps, proposed, strict=True):
            core = example.cores[at].lower()
            barred = {core, *antonyms_of(core)}
            found[at] = [one for one in words if one.lower() not in barred and not is_negation(one)]
        return found

    def change(self, draft: Draft, position: int) -> str:
        ranked: list[str] = draft.example.prepared[position]
        if draft.is_last_edit:
            for word in ranked:
                if (text := draft.with_core(position, word)) not in draft.earlier:
                    draft.earlier.add(text)
                    return word
        return ranked[0]


def _is_replaceable(example: Example, position: int) -> bool:
    lead, core, _ = example.parts[position]
    following = example.cores[position + 1 : position + 2]
    # Tokenised text splits off the ends of "it 's" and "ca n't".
    is_piece = (lead in ("'", "’") and len(core) < 3) or following in (["n't"], ["n’t"])
    is_word = len(core) <= 30 and not _UNSPACED.search(core)
    return is_word and not is_piece and not is_negation(core)
