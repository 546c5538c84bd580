"""Spellings that sound the same."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import combinations, pairwise
from typing import Any

from rapidfuzz.distance import Levenshtein

from evalray.suites.robustness.dimensions.editing import Draft, EditDimension
from evalray.suites.robustness.dimensions.lexicon import is_negation, read_table, resources
from evalray.suites.robustness.dimensions.text import Example, with_capitals_of

_WORD = re.compile(r"(?=.{3,30}$)[A-Za-z]+(?:['’-][A-Za-z]+)*")
_MOST_RULES = {"general": 1, "malicious": 3}
# V stands for a vowel and C for a consonant. Where a pattern has a group, only that is replaced.
_RESPELLINGS = {
    "ph": "f",
    r"(?<!f)f(?![ft]|\b)": "ph",
    r"(?<!c)c(?=[aoulrt]|\b)": "k",
    r"(?<!c)k(?=[aoulr])|(?<=[nrs])k\b": "c",
    r"(?<=V)c\b": "ck",
    "ck": "k kk",
    r"ck(?![eiy])": "c",
    r"(?<![cs])c(?=[eiy])": "s",
    r"\bs(?=[eiy])": "c",
    r"(?<=[eiou])s(?=[eiy])|(?<=[bdglmnrvwy])s\b|[^cfkpt]e(s)\b": "z",
    r"(?<=V)z(?=V)": "s",
    "qu": "kw",
    r"(?<=V)x": "ks",
    r"\bwh(?!o)": "w",
    r"\b[wk](?=[rn])": "",
    r"(?<=V)tch": "ch",
    "ee": "ea ie",
    r"ea(?![dru]|lth|th|sur|sant)": "ee",
    r"ea(?=d|lth|sur|sant)": "e",
    r"ie(?=[cfklv])": "ei ee",
    r"(?<=c)ei": "ie ee",
    r"ai(?!r)": "ay ei",
    "ay": "ey ai",
    "oa": "oe ow",
    "oi": "oy",
    "oy": "oi",
    r"oo(?!r)": "u",
    r"ou(?=nd|nt|t|d)": "ow",
    r"ow(?=n|d|er)": "ou",
    r"C(ow)\b": "oe",
    "ew": "ue oo",
    "au(?!gh)": "aw",
    "aw(?!V)": "au",
    r"(?<!V)ight": "ite yte",
    r"(?<=C)i(?=C)": "y",
    r"(?<=C)y(?=C)": "i",
    r"VC+(y)\b": "ie ee i ey",
    r"(?<=w)a(?=tch|nt|sh|s\b|nd)|(?<=wh)a(?=t)": "o",
    r"(?<=[lcsdb])o(?=ve|me|ne\b)|(?<=[mw])o(?=n[et]|ther|r[dklst])": "u",
    r"(?<=C)[eiu](?=r(?:[^aeiouyr]|\b))": "e i u",
    r"VC+([eo]r)\b": "ar er or",
    r"[bcdfgkpt](le)s?\b": "el ul",
    r"(?<=[^s])tion": "shun shon",
    r"VC+(ous)": "us ess",
    r"[aeiouy]C+(ure)\b": "ur",
    r"[aeiouy]C+iv(e)\b": "",
    r"(?<=C)e(?=d\b)": "",
    # A vowel after the first syllable is often unstressed, unless a silent e makes it long.
    r"[aeiouy]C+([aio])(?=C)(?!Ce[sd]?\b|[sdw]\b|ng|gh|ss|ct|ll|Cion)": "e",
    r"[aeiouy]C+(e)(?=C)(?!Ce[sd]?\b|[sdw]\b|ng|gh|ss|ct|ll|Cion)": "a i",
}
_RULES = [
    (re.compile(f"(?=({expanded}))"), new.split(" "))
    for pattern, new in _RESPELLINGS.items()
    for expanded in [pattern.replace("V", "[aeiou]").replace("C", "[b-df-hj-np-tv-xz]")]
]
_DOUBLED = re.compile(r"([bdfglmnprstz])\1")
# After a single vowel, and not before an e, i or y that may make that vowel long.
_SINGLE = re.compile(r"(?<![aeiou])[aeiou]([bdfglmnprt])(?![eiyh]|\1|(?<=n)[gk]|(?<=ed)\b)")


class Phonetic(EditDimension):
    settings = ("malicious", "general")

    def check(self, corpus: Sequence[str]) -> dict[str, Any]:
        return resources("homophones.txt.gz", "jellyfish")

    def prepare(self, texts: Sequence[str]) -> list[Example]:
        examples = super().prepare(texts)
        for example in examples:
            example.prepared = [spellings(core, self.setting) for core in example.cores]
            example.positions = [place for place in example.positions if example.prepared[place]]
        return examples

    def change(self, draft: Draft, position: int) -> str | None:
        found: dict[str, int] = draft.example.prepared[position]
        # A word that is hit again moves further from the original, and still sounds like it.
        reached = found.get(draft.cores[position], 0)
        further = [spelling for spelling, edits in found.items() if edits > reached]
        if not further:
            return None
        nearest = min(found[spelling] for spelling in further)
        limit = draft.random.randint(nearest, max(nearest, len(draft.example.cores[position])))
        return draft.random.choice([spelling for spelling in further if found[spelling] <= limit])


@lru_cache(2**13)
def spellings(word: str, setting: str) -> dict[str, int]:
    """Each with its distance from the word, which is 1 in the general setting."""
    from jellyfish import metaphone

    if not _WORD.fullmatch(word):
        return {}
    lower, sounds = word.lower(), _homophones()
    alike = [one for one in sounds.get(lower, ()) if not is_negation(one)]
    # With another first letter, most of the dictionary's homophones are unreadable surnames.
    found = [with_capitals_of(word, one) for one in alike if one[0] == lower[0]]
    code, parts = metaphone(lower), {*lower.split("-"), *alike}
    for spelling in _respellings(word, _MOST_RULES[setting]):
        # Another word of the dictionary is read as that word, as "bed" is for "bad".
        is_new = all(part in parts or part not in sounds for part in spelling.lower().split("-"))
        if is_new and metaphone(spelling) == code:
            found.append(spelling)
    edits = {spelling: Levenshtein.distance(lower, spelling.lower()) for spelling in found}
    most = 1 if setting == "general" else len(word)
    return {spelling: count for spelling, count in edits.items() if 0 < count <= most}


def _respellings(word: str, most_rules: int) -> Iterator[str]:
    changes = sorted(set(_changes(word.lower())))
    for count in range(1, most_rules + 1):
        for chosen in combinations(changes, count):
            # Changes that touch would undo the context that each was made for.
            if all(first[1] < second[0] for first, second in pairwise(chosen)):
                spelling = word
                for start, end, new in reversed(chosen):
                    new = new.upper() if word.isupper() else with_capitals_of(word[start], new)
                    spelling = spelling[:start] + new + spelling[end:]
                yield with_capitals_of(word, spelling)


def _changes(word: str) -> Iterator[tuple[int, int, str]]:
    for rule, replacements in _RULES:
        for match in rule.finditer(word):
            start, end = match.span(2 if rule.groups > 1 and match[2] else 1)
            yield from ((start, end, new) for new in replacements if new != word[start:end])
    for match in _DOUBLED.finditer(word):
        yield *match.span(), match[1]
    for match in _SINGLE.finditer(word):
        yield *match.span(1), match[1] * 2


@cache
def _homophones() -> dict[str, list[str]]:
    groups = (line.split() for line in read_table("homophones.txt.gz").splitlines())
    return {word: group for group in groups for word in group}
