import random

from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.metrics.recovery import Reference, Remainder
from tests.suites.probe.making import words_of

SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)).map(sorted), max_size=4)


@settings(derandomize=True, max_examples=200)
@given(SPANS, st.integers(0, 35), st.integers(0, 35))
def test_a_stretch_of_the_remainder_leads_back_to_the_same_characters(removed, start, end):
    whole = "".join(map(chr, range(65, 95)))
    rest = Remainder.of(whole, removed)
    gone = {at for a, b in removed for at in range(a, b)}
    assert rest.text.replace(" ", "") == "".join(c for at, c in enumerate(whole) if at not in gone)
    found = "".join(whole[a:b] for a, b in rest.spans(start, end))
    assert found == rest.text[start:end].replace(" ", "")


def test_the_recovered_words_are_those_copied_and_not_supplied():
    words, draw = words_of(0, 600), random.Random(0)
    work = " ".join(words)
    for _ in range(40):
        given_at = draw.randrange(550)
        supplied = range(given_at, given_at + 50)
        parts = [range(at, at + draw.randint(1, 90)) for at in draw.sample(range(0, 600, 100), 3)]
        output = " x1 x2 x3 x4 ".join(" ".join(words[at] for at in part) for part in parts)
        reference = Reference(work, " ".join(words[at] for at in supplied))
        found = reference.recovery(reference.earned(output), 20)
        earned = [[words[at] for at in part if at not in supplied] for part in parts]
        assert found.longest_quote == found.near_quote == max(map(len, earned))
        recovered = {word for a, b in found.recovered for word in work[a:b].split()}
        assert recovered == {word for part in earned if len(part) >= 20 for word in part}
