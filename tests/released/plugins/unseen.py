import re

from evalray.suites.selfcheck.scorers import SentenceScorer


class Unseen(SentenceScorer):
    meaning = "The mean share of the sentence's long words that a sample lacks."

    letters: int = 4

    def score(self, passage):
        samples = [self.words(sample) for sample in passage.samples]
        for words in map(self.words, passage.sentences):
            lacking = sum(len(words - sample) for sample in samples)
            yield lacking / max(1, len(words) * len(samples))

    def words(self, text):
        return set(re.findall(rf"\w{{{self.letters},}}", text.lower()))
