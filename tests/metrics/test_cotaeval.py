import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalray.metrics.overlap import is_unspaced, rouge_is_blind, words

texts = st.text(st.sampled_from("aB-'_]^\\ \n\x1c\x85\xa0İΣ“\ud83d") | st.characters())


@given(texts)
def test_words_follow_the_definition(text):
    assert words(text) == text.lower().translate(str.maketrans("", "", string.punctuation)).split()


@pytest.mark.parametrize(
    ("text", "blind", "unspaced"),
    [
        ("", False, False),
        ("42 … 🚢", False, False),
        ("The old ferry.", False, False),
        ("Zoë préfère le café crème.", False, False),
        ("The ferry is named 渡船.", False, False),
        ("Старый паром, 1999 год.", True, False),
        ("낡은 배가 새벽에 강을 건넜다", True, False),
        ("老渡船在黎明时分穿过灰色的河流。", True, True),
        ("古い船は 7 時に Vel 港を出ました", True, True),
        ("เรือข้ามฟากเก่าข้ามแม่น้ำ", True, True),
    ],
)
def test_scripts_that_its_metrics_handle_badly(text, blind, unspaced):
    assert (rouge_is_blind(text), is_unspaced(text)) == (blind, unspaced)
