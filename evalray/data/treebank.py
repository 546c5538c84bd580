"""Undoing Penn Treebank tokenisation, which spaces out punctuation and splits contractions."""

import re

_BRACKETS = {"LRB": "(", "RRB": ")", "LSB": "[", "RSB": "]", "LCB": "{", "RCB": "}"}
_BRACKET = re.compile(rf"-({'|'.join(_BRACKETS)})-")
# Line breaks stay, so only the space character is ever removed.
_RULES = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"(?<=\w) (n't|'(?:s|m|d|ll|re|ve))(?!\w)", r"\1"),
        (r"(?<=\w\.) ('s)(?!\w)", r"\1"),
        (r"\b(can) (not)\b|\b(gon|wan) (na)\b|\b(got) (ta)\b", r"\1\2\3\4\5\6"),
        (r"(?<=\S) ([,;:?!%)\]}]+|\.(?!\.))(?=[\s)\]},.;:?!]|$)", r"\1"),
        (r"(?<!\S)([(\[{]+) ", r"\1"),
        (r"(?<=[(\[{])([(\[{]) ", r"\1"),
        (r"([$#£€]) (?=\d)", r"\1"),
        (r"(?<=\S) ('{1,2})(?!\w)", r"\1"),
        (r"(?<!`)`` ?(?!`)|''(?!')", '"'),
        (r"(?<![^\s\"(])` ", "'"),
    )
]


def detokenize(text: str) -> str:
    """``-LRB- CNN -RRB- It 's over , he said .`` becomes ``(CNN) It's over, he said.``"""
    text = _BRACKET.sub(lambda match: _BRACKETS[match[1]], text)
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return text
