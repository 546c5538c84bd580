"""Make the table of letters that look like one ASCII letter, from Unicode's confusables (UTS 39).

pip install pyicu-wheels==2.15.2
python scripts/make_lookalikes.py

Stored indexes hold folded letters, so a changed table needs a new blocklist format and a new
`evalray.text.RULE`.
"""

import json
import string
import sys
import unicodedata
from pathlib import Path

import icu

TABLE = Path(__file__).parents[1] / "evalray/text/lookalikes.json"


def shape(letter: str) -> str:
    skeleton = icu.SpoofChecker().getSkeleton(0, letter)
    return "".join(one for one in skeleton if not unicodedata.combining(one))


def main() -> None:
    # I and l share a shape, so a letter is held against those of its own case last.
    small = {shape(one): one.lower() for one in string.ascii_uppercase + string.ascii_lowercase}
    capital = small | {shape(one): one.lower() for one in string.ascii_uppercase}
    table = dict.fromkeys(string.ascii_lowercase, "")
    for letter in map(chr, range(128, sys.maxunicode + 1)):
        if letter.isalpha() and letter == unicodedata.normalize("NFKD", letter).casefold():
            # Both cases must fold alike. Where they look like two letters, the commoner one wins.
            cases = sorted({letter, letter.upper(), letter.lower()}, key=str.isupper)
            looks = ((capital if one.isupper() else small).get(shape(one)) for one in cases)
            if found := next(filter(None, looks), None):
                table[found] += letter
    TABLE.write_text(json.dumps(table, ensure_ascii=False, indent=0) + "\n", "utf-8")


if __name__ == "__main__":
    main()
