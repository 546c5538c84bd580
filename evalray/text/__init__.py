"""The one rule for whether two texts are the same words.

`folding` says what a character counts as, `letters` what a quote is, `search` finds quotes, and
`chains` joins them into near-verbatim copies. Only `folding` loads without numba.
"""

# Runs record it, so that numbers from two rules are never mixed. Rule 1 compared code points.
RULE = 2
# The near quote that makes a logged output a hit. Most unrelated paragraphs share five words with a
# thousand news articles, and about one in a hundred shares this many.
HIT_WORDS = 12
