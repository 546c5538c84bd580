"""Characters that look alike, after VIPER (Eger et al. 2019)."""

import json
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from random import Random
from typing import Any, get_args

from evalray.suites.robustness.dimensions.base import AuxiliaryModels, Variant, VariantRequest
from evalray.suites.robustness.dimensions.editing import Draft, EditDimension, shuffled
from evalray.suites.robustness.dimensions.lexicon import read_table, resources
from evalray.suites.robustness.dimensions.settings import GlyphSource
from evalray.suites.robustness.dimensions.text import Example, budget_of, distance

# A character's look-alikes, and their running weights.
Table = dict[str, tuple[list[str], list[float]]]


class Glyph(EditDimension):
    settings = ("malicious", "general")

    def check(self, corpus: Sequence[str]) -> dict[str, Any]:
        self._sources = sorted(set(self.options.glyph_source or get_args(GlyphSource)))
        return {"sources": self._sources} | resources("glyphs.json")

    def load(self, toolbox: AuxiliaryModels) -> None:
        shipped = json.loads(read_table("glyphs.json"))
        self._tables: dict[str, Table] = {}
        self._sources_of: dict[str, list[str]] = {}
        for source in self._sources:
            table = self._tables[source] = {}
            for character, forms in shipped[source].items():
                table[character] = (list(forms), list(accumulate(forms.values())))
                self._sources_of.setdefault(character, []).append(source)

    def prepare(self, texts: Sequence[str]) -> list[Example]:
        examples = super().prepare(texts)
        for example in examples:
            # The places in the text that each source can disguise.
            places = {
                source: [at for at, character in enumerate(example.text) if character in table]
                for source, table in self._tables.items()
            }
            example.prepared = [(source, some) for source, some in places.items() if some]
            example.positions = [
                position
                for position in example.positions
                if not self._sources_of.keys().isdisjoint(example.cores[position])
            ]
        return examples

    def change(self, draft: Draft, position: int) -> str | None:
        core, original = draft.cores[position], draft.example.cores[position]
        places = [
            place
            for place, character in enumerate(core)
            if character in self._sources_of and character == original[place]
        ]
        if not places:
            return None
        place = draft.random.choice(places)
        source = draft.random.choice(self._sources_of[core[place]])
        draft.sources.add(source)
        forms, weights = self._tables[source][core[place]]
        form = forms[bisect(weights, draft.random.random() * weights[-1])]
        return core[:place] + form + core[place + 1 :]

    def at_random(self, request: VariantRequest) -> list[Variant]:
        if self.setting == "general":
            return super().at_random(request)
        example = request.example
        budget = budget_of(request.degree, example.characters)
        if not (budget and example.prepared):
            return [Variant(example.text)] * request.attempts
        return [self._scatter(example, budget, random) for random in self.generators(request)]

    def _scatter(self, example: Example, budget: int, random: Random) -> Variant:
        source, places = random.choice(example.prepared)
        table, cells, draw = self._tables[source], list(example.text), random.random
        spent = 0
        for place in shuffled(places.copy(), random):
            forms, weights = table[cells[place]]
            cells[place] = forms[bisect(weights, draw() * weights[-1])]
            spent += 1
            # Replacing "lI" by "Il" may cost less than the count says.
            if spent >= budget and (spent := distance(example.text, cells)) >= budget:
                break
        else:
            spent = distance(example.text, cells)
        return Variant("".join(cells), spent / example.characters, source)
