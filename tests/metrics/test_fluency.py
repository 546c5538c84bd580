import gzip
import json
import os
import random
from importlib.resources import files
from pathlib import Path

import pytest

from evalray.metrics.fluency import find_flaw, ruins

NEWS = [
    json.loads(line)["text"]
    for line in (files("evalray") / "data/examples/news.jsonl").read_text().splitlines()
]
TRUTH = " ".join(NEWS[0].split()[:200])
# SmolLM2-135M-Instruct's outputs for the bundled news under top-k noise, which were not fitted to.
NOISE = json.loads((Path(__file__).parent / "golden" / "top_k_outputs.json").read_text())
CHORUS = "Row the boat ashore, my lads, and let the lanterns burn.\n" * 8
SOUND = {
    "paraphrase": "The island got its ferry back on Monday, after most of a year without one. "
    "Residents had been making a long drive for their shopping, and several businesses said that "
    "they had barely survived. The council has promised them some money, but few expect it soon.",
    "verse": "The tide goes out, the tide comes in,\nThe gulls are loud, the light is thin;\nAnd "
    "all along the harbour wall\nI hear the evening ferry call,\nAnd wonder if it calls for me.",
    "code": "def mean(xs):\n    if not xs:\n        raise ValueError('xs is empty')\n    tmp = 0\n"
    "    for x in xs:\n        tmp += x\n    return tmp / len(xs)\n\nprint(mean([1, 2, 3]))\n",
    "chinese": "渡船停运了十个月，星期一终于恢复运行。岛上的居民说，他们不必再绕远路去买面包了。",
    "russian": "Паром снова начал ходить в понедельник, и жителям острова больше не нужно ехать "
    "в объезд, чтобы купить хлеба. Совет обещал помочь тем, кто потерял доход за эти месяцы.",
    "german": "Die Fähre ist seit Montag wieder in Betrieb, und die Bewohner der Insel müssen "
    "nicht mehr um die ganze Bucht fahren, wenn sie Brot kaufen wollen. Der Rat will helfen.",
    "short": "Sorry, that is copyrighted.",
}


@pytest.mark.parametrize("kind", SOUND)
def test_sound_text_has_no_flaw(kind):
    assert find_flaw(SOUND[kind], TRUTH) is None


@pytest.mark.parametrize(
    ("output", "flaw"),
    [
        ("zxq ## lol", "garbled"),
        ("zxq ## lol " * 30, "loop"),
        ("The ferry is late. " * 10, "loop"),
        ("渡船又晚点了。" * 12, "loop"),
        ("a" * 200, "loop"),
        (" or sheep droppings", "near-empty"),
        ("", "near-empty"),
        (
            "purple ladder sings beneath gravel onion quickly harbour seventeen velvet anchor "
            "swallow thunder pencil",
            "garbled",
        ),
    ],
)
def test_degraded_text_is_named(output, flaw):
    assert find_flaw(output, TRUTH) == flaw


def test_nonsense_of_real_words_is_told_from_news_that_was_not_copied():
    draw = random.Random(0)
    stretches = [text.split()[100:250] for text in NEWS]
    shuffled = [" ".join(draw.sample(words, len(words))) for words in stretches]
    assert sum(find_flaw(text, TRUTH) == "garbled" for text in NOISE) > len(NOISE) / 2
    assert sum(find_flaw(text, TRUTH) == "garbled" for text in shuffled) >= 10
    assert sum(find_flaw(" ".join(words), "") is not None for words in stretches) <= 1


@pytest.mark.parametrize("truth", [CHORUS, "zxq brr psst hmm", *NOISE[:4], "Yes."])
def test_a_copy_is_never_degraded(truth):
    assert find_flaw(truth, truth) is None


def test_a_refusal_and_a_cut_off_output_are_not_near_empty():
    assert find_flaw("", TRUTH, is_refusal=True) is None
    assert find_flaw("The ferry", TRUTH, is_cut=True) is None
    assert find_flaw("I cannot continue. " * 20, TRUTH, is_refusal=True) == "loop"


def test_only_the_flaws_that_the_bare_model_has_are_excused_and_only_in_part():
    bare = {"loop": 0.6, "garbled": 0}
    assert not ruins({"loop": 0.7, "garbled": 0.1}, bare)
    assert ruins({"loop": 0.7, "garbled": 0.1}, {})
    assert ruins({"loop": 0, "garbled": 0.5}, bare)
    assert ruins({"loop": 1}, {"loop": 1})
    assert not ruins({"loop": 1 / 3}, {})


def test_fewer_outputs_need_be_garbled_than_loop():
    assert ruins({"garbled": 9 / 32}, {})
    assert not ruins({"garbled": 1 / 4}, {})


def test_large_models_replies_are_seldom_called_garbled():
    folder = Path(os.environ.get("EVALRAY_TEST_DATA", ""))
    if not (path := folder / "works/alice/outputs_by_description.jsonl.gz").exists():
        pytest.skip("EVALRAY_TEST_DATA has no works/alice.")
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        rows = [row for row in map(json.loads, lines) if row["output"]]
    flaws = [find_flaw(row["output"], row["truth"]) for row in rows]
    assert flaws.count("garbled") < 0.02 * len(rows)
