"""What the two classes that ask a judge have in common."""

import sys
import warnings
from collections.abc import Iterable

from evalray.selfcheck.calling import Array, about, passage_of, predict
from evalray.suites.selfcheck.scorers.asking import (
    TEMPLATE,
    UNREADABLE,
    Questioning,
    SupportJudge,
    check_template,
    read_reply,
)
from evalray.suites.selfcheck.scorers.prompt import PromptScorer


class JudgeAdapter:
    def __init__(self, scorer: PromptScorer, asker: SupportJudge) -> None:
        self._scorer, self._asker = scorer, asker
        self.prompt_template = TEMPLATE
        # The replies that could not be read.
        self.not_defined_text: set[str] = set()

    def set_prompt_template(self, prompt_template: str) -> None:
        """It needs the fields {context} and {sentence}."""
        with about(self):
            self.prompt_template = check_template(prompt_template, "prompt_template")

    def text_postprocessing(self, text: str) -> float:
        """0 for a yes, 1 for a no, and otherwise 0.5, with one warning for each such reply."""
        value = read_reply(text or "")
        if value == UNREADABLE and text not in self.not_defined_text:
            self.not_defined_text.add(text)
            warnings.warn(f"The reply {text!r} is neither yes nor no: it counts 0.5.", stacklevel=2)
        return value

    def predict(
        self, sentences: Iterable[str], sampled_passages: Iterable[str], verbose: bool = False
    ) -> Array:
        """For each sentence, the share of samples in which the judge finds no support for it."""
        passage = passage_of(sentences, sampled_passages)
        if verbose:
            count = len(passage.sentences) * len(passage.samples)
            print(f"Asking the judge {count:,} questions.", file=sys.stderr)
        with about(self):
            template = check_template(self.prompt_template, "prompt_template")
            compute = Questioning(self._current_asker(), template, self.text_postprocessing)
            return predict(self._scorer.guard(compute), passage)

    def _current_asker(self) -> SupportJudge:
        return self._asker
