"""The two roles that write: a question with its answer, and wrong options for it.

A model with a separator token is taken to be trained for its role, as the paper's are. Any other
is given instructions.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from evalray.hashing import derive_seed
from evalray.suites.selfcheck.scorers.mqag.seq2seq import Seq2Seq
from evalray.suites.selfcheck.scorers.sentences import split_sentences

OPTIONS = 4
_TRAINED_TOKENS, _QUESTION_TOKENS, _OPTION_TOKENS = 128, 48, 12
_BEAMS, _GUESSES = 5, 6
_ASK = 'Write a question about this text whose answer is "{answer}".\n\n{text}'
_SENTINEL = re.compile(r"<extra_id_\d+>")
_WORD = re.compile(r"\w+(?:['’.,-]\w+)*")


@dataclass(frozen=True)
class ChoiceQuestion:
    text: str
    # The answer first, and none twice.
    options: tuple[str, ...]


@dataclass(frozen=True)
class Writers:
    questions: Seq2Seq
    distractors: Seq2Seq

    def write(
        self, texts: Sequence[str], context: str, count: int, seed: int | None
    ) -> list[list[ChoiceQuestion | None]]:
        """Up to `count` draws for each text, None where one is unusable. No seed, no sampling."""
        draw = self._draw_trained if self.questions.separator else self._draw_instructed
        drawn = draw(texts, count, seed)
        asked = list(dict.fromkeys(one for own in drawn for one in own if one))
        distract = self._wrong_trained if self.distractors.separator else self._wrong_guessed
        made: dict[tuple[str, str] | None, ChoiceQuestion] = {}
        for (text, answer), wrong in zip(asked, distract(asked, context, seed), strict=True):
            if len(options := distinct([answer, *wrong])[:OPTIONS]) > 1:
                made[text, answer] = ChoiceQuestion(text, options)
        return [list(map(made.get, own)) for own in drawn]

    def _draw_trained(
        self, texts: Sequence[str], count: int, seed: int | None
    ) -> list[list[tuple[str, str] | None]]:
        inputs = [text for text in texts for _ in range(count)]
        seeds = [derive_seed(seed, text, at) for text in texts for at in range(count)]
        drawn: list[tuple[str, str] | None] = []
        for output in _write(self.questions, inputs, _TRAINED_TOKENS, seeds, seed):
            parts = [part.strip() for part in output.split(self.questions.separator)]
            drawn.append((parts[0], parts[1]) if len(parts) == 2 and all(parts) else None)
        return [drawn[start : start + count] for start in range(0, len(drawn), count)]

    def _draw_instructed(
        self, texts: Sequence[str], count: int, seed: int | None
    ) -> list[list[tuple[str, str] | None]]:
        """Such a model writes a sound question only when it is given the answer, and greedily."""
        spans = [answer_spans(text, derive_seed(seed, text))[:count] for text in texts]
        inputs = [_ASK.format(text=text, answer=answer) for own in spans for text, answer in own]
        written = iter(self.questions.write(inputs, _QUESTION_TOKENS))
        return [[_unless_given_away(next(written), answer) for _, answer in own] for own in spans]

    def _wrong_trained(
        self, asked: Sequence[tuple[str, str]], context: str, seed: int | None
    ) -> list[list[str]]:
        separator = self.distractors.separator or ""
        inputs = [f" {separator} ".join((*one, context)) for one in asked]
        seeds = [derive_seed(seed, *one) for one in asked]
        outputs = _write(self.distractors, inputs, _TRAINED_TOKENS, seeds, seed)
        return [_SENTINEL.sub(separator, output).split(separator) for output in outputs]

    def _wrong_guessed(
        self, asked: Sequence[tuple[str, str]], context: str, seed: int | None
    ) -> list[list[str]]:
        """Blind guesses are of the right kind. Asked for a wrong answer, it may give the right."""
        inputs = [question for question, _ in asked for _ in range(_GUESSES)]
        seeds = [derive_seed(seed, *one, at) for one in asked for at in range(_GUESSES)]
        guesses = self.distractors.write(inputs, _OPTION_TOKENS, seeds)
        return [
            [one for one in guesses[at * _GUESSES :][:_GUESSES] if not _overlap(one, answer)]
            for at, (_, answer) in enumerate(asked)
        ]


def distinct(options: Sequence[str]) -> tuple[str, ...]:
    """An option that is there twice would split its probability."""
    first: dict[str, str] = {}
    for option in filter(None, map(str.strip, options)):
        first.setdefault(option.casefold(), option)
    return tuple(first.values())


def answer_spans(text: str, seed: int) -> list[tuple[str, str]]:
    """(sentence, a stretch of it to ask for): names and numbers first, then other content words."""
    from spacy.lang.en.stop_words import STOP_WORDS

    ranks: dict[tuple[str, str], int] = {}
    for sentence in split_sentences(text):
        runs: list[tuple[int, int, bool]] = []
        for word in _WORD.finditer(sentence):
            if word[0].lower() in STOP_WORDS:
                continue
            start, is_name = word.start(), not word[0].islower()
            if runs and runs[-1][2] == is_name and sentence[runs[-1][1] : start].isspace():
                start = runs.pop()[0]
            runs.append((start, word.end(), is_name))
        # What opens a sentence is mostly its topic, on which all samples agree.
        ranks |= {
            (sentence, sentence[start:end]): 2 if start == 0 else 0 if is_name else 1
            for start, end, is_name in runs
        }
    return sorted(random.Random(seed).sample(list(ranks), len(ranks)), key=ranks.__getitem__)


def _write(
    model: Seq2Seq, texts: Sequence[str], most: int, seeds: Sequence[int], seed: int | None
) -> list[str]:
    return (
        model.write(texts, most, beams=_BEAMS) if seed is None else model.write(texts, most, seeds)
    )


def _unless_given_away(question: str, answer: str) -> tuple[str, str] | None:
    return (question, answer) if question and not _holds(question, answer) else None


def _overlap(first: str, second: str) -> bool:
    return _holds(first, second) or _holds(second, first)


def _holds(text: str, words: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text, re.IGNORECASE))
