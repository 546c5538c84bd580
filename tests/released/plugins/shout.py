from evalray.suites.robustness.dimensions import WordDimension


class Shout(WordDimension):
    def candidates(self, word):
        return [word.upper()]
