"""synonym, inflect and contextual."""

import sys
from functools import partial

import pytest

from evalray.errors import InputError
from tests.suites.robustness.dimensions.making import REVIEW, make, replacements, variants

HOWNET = """
from types import SimpleNamespace as Thing

class HowNetDict:
    def get_all_senses(self):
        print("Initializing OpenHowNet succeeded!")
        shows, photo = Thing(en_zh="shows"), Thing(en_zh="image")
        senses = [("movie", "noun", [shows]), ("talkie", "noun", [shows]),
                  ("screen", "verb", [shows]), ("motion picture", "noun", [shows]),
                  ("snapshot", "noun", [shows, photo])]
        return [Thing(en_word=w, en_grammar=g, sememes=s) for w, g, s in senses]
"""


@pytest.fixture(scope="module")
def synonym():
    return make("synonym", synonyms="wordnet", synonym_lm="none")


def test_synonyms_are_inflected_and_keep_capitals(synonym):
    found = replacements(synonym, "Movies began quickly, then everybody bought huge houses.")
    assert "Films" in found["Movies"]
    assert "started" in found["began"]
    assert "rapidly," in found["quickly,"]
    assert "purchased" in found["bought"]
    assert "immense" in found["huge"]


def test_synonyms_spare_function_words_names_and_negations(synonym):
    text = "It does not , for John 's part , ever have hardly a can"
    assert variants(synonym, text, 1.0, 1)[0].text == text


def test_synonyms_avoid_rare_senses_and_suit_the_article(synonym):
    found = replacements(synonym, "women saw a huge , entertaining film")
    assert found["women"] == found["entertaining"] == set()
    assert "vast" in found["huge"]
    assert "immense" not in found["huge"]
    narrow = make("synonym", synonyms="wordnet", senses=1, synonym_lm="none")
    first_sense = replacements(narrow, "the film")
    assert "movie" in first_sense["film"] < replacements(synonym, "the film")["film"]


def test_the_synonyms_that_the_masked_model_finds_likely_are_kept(synonym, masked_lm):
    from transformers import pipeline

    fill = pipeline("fill-mask", masked_lm, device="cpu")
    fill = partial(fill, top_k=len(fill.tokenizer))
    ranking = make("synonym", synonyms="wordnet", synonym_lm=masked_lm)
    texts = [REVIEW, *(f"{word} film , the story" for word in REVIEW.lower().split()[:12])]
    outcomes = set()
    for whole, kept in zip(synonym.prepare(texts), ranking.prepare(texts), strict=True):
        for at in whole.positions:
            [(_, offered)] = whole.prepared[at]
            gap = whole.words[at].replace(whole.cores[at], "[MASK]")
            text = " ".join([*whole.words[:at], gap, *whole.words[at + 1 :]])
            found = {one["token_str"]: one["score"] for one in fill(text)}
            chances = {word: found[word] for word in offered if word in found}
            least = max([0.001, *(chance / 10 for chance in chances.values())])
            fitting = [word for word, chance in chances.items() if chance >= least]
            assert kept.prepared[at] == [("wordnet", fitting)] * bool(fitting)
            assert (at in kept.positions) == bool(fitting)
            outcomes |= {(word in fitting, chance >= 0.001) for word, chance in chances.items()}
    assert outcomes == {(True, True), (False, True), (False, False)}
    assert ranking.identity != synonym.identity


def test_a_users_table_is_not_ranked(tmp_path, masked_lm):
    (table := tmp_path / "mine.csv").write_text("film,talkie")
    both = make("synonym", synonyms=["wordnet", table], synonym_lm=masked_lm)
    assert "talkie" in replacements(both, "the film")["film"]
    alone = make("synonym", synonyms=table, synonym_lm=tmp_path / "no model")
    assert replacements(alone, "the film")["film"] == {"talkie"}


@pytest.mark.pretrained
def test_a_synonym_has_the_words_sense_in_its_sentence(synonym):
    text = "It crashes every time I open it, and nobody answers my emails."
    ranking = make("synonym", synonyms="wordnet")
    before, after = replacements(synonym, text), replacements(ranking, text)
    assert "clip" in before["time"]
    assert "results" in before["answers"]
    assert after["time"] == set()
    assert "results" not in after["answers"]
    assert "movie" in replacements(ranking, "Critics call it the best film of the year.")["film"]


@pytest.mark.parametrize(
    "content",
    [
        b"film\tflick\treel\ngood\tbad\tfine\tnot\n",
        b'\xef\xbb\xbfword,synonyms\r\nFilm,"flick, reel, motion picture"\r\n\r\ngood,fine\r\n',
        "# mine\nfilm;flick\nfilm;reel\ngood;fine".encode("utf-16"),
        b"film\tflick\t0.83\nfilm\treel\t.7\ngood\tfine\t1.0\n",
        b"My table\nsynonyms;class;Word\nflick, reel;noun;film\nfine;adjective;good\n",
        b'{"film": ["flick", "reel"], "good": "fine"}',
    ],
)
def test_a_users_table_is_inflected_and_cleared_of_antonyms(tmp_path, content):
    (table := tmp_path / "mine.txt").write_bytes(content)
    found = replacements(make("synonym", synonyms=table), "good films , one word")
    assert found == {"good": {"fine"}, "films": {"flicks", "reels"}} | {
        word: set() for word in (",", "one", "word")
    }


def test_sources_are_equally_likely_and_a_tables_content_is_its_identity(tmp_path):
    (table := tmp_path / "mine.csv").write_text("film,reel")
    both = make("synonym", synonyms=["wordnet", table], synonym_lm="none")
    sources = [variant.source for variant in variants(both, "film", 1.0, 400)]
    assert sources.count("table") == pytest.approx(200, abs=40)
    table.write_text("film,talkie")
    assert make("synonym", synonyms=["wordnet", table], synonym_lm="none").identity != both.identity


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read --synonyms"),
        (b"", "no word with a one-word synonym"),
        (b"film movie\n", "tabs or commas"),
        (b'{"film": [1]}', "the entry 'film'"),
        (b'{"film": \n', "line 2"),
        (b"[]", "holds a list"),
    ],
)
def test_a_bad_table_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        make("synonym", synonyms=tmp_path / "mine.txt")


def test_hownet_is_used_once_it_is_installed(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(InputError, match="pip install OpenHowNet"):
        make("synonym", synonyms="hownet")
    (tmp_path / "OpenHowNet.py").write_text(HOWNET)
    (tmp_path / ".openhownet/resources").mkdir(parents=True)
    (tmp_path / ".openhownet/resources/HowNet_dict_complete").write_text("data")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        made = variants(make("synonym", synonym_lm="none"), "movies", 1.0, 30)
    finally:
        sys.modules.pop("OpenHowNet", None)
    assert {one.text for one in made if one.source == "hownet"} == {"talkies"}
    assert {one.source for one in made} == {"hownet", "wordnet"}
    assert capsys.readouterr().out == ""


def test_inflect_draws_the_other_forms_of_the_same_class():
    found = replacements(make("inflect"), "They watched Good comedy, the watch 's slowly in Paris")
    assert {word: forms for word, forms in found.items() if forms} == {
        "watched": {"watch", "watches", "watching"},
        "Good": {"Better", "Best"},
        "comedy,": {"comedies,"},
        "watch": {"watches"},
    }


def test_contextual_takes_the_models_ranking_without_what_it_must_reject(masked_lm):
    import torch
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(masked_lm)
    network = AutoModelForMaskedLM.from_pretrained(masked_lm)
    words = ["the", "old", "film", "is", "not", "long", "."]
    antonyms = {"old": {"young", "new"}, "long": {"short"}}
    _, example = make("contextual", masked_lm=masked_lm).prepare([REVIEW, " ".join(words)])
    assert example.positions == [0, 1, 2, 3, 5]
    for at in example.positions:
        inputs = tokenizer(" ".join([*words[:at], "[MASK]", *words[at + 1 :]]), return_tensors="pt")
        with torch.no_grad():
            top = network(**inputs).logits[0, at + 1].topk(10).indices.tolist()
        barred = {words[at], "not", "never", *antonyms.get(words[at], ())}
        ranked = tokenizer.convert_ids_to_tokens(top)
        assert example.prepared[at] == [
            one for one in ranked if one.isalpha() and one not in barred
        ]


def test_contextual_moves_down_the_ranking_so_as_not_to_repeat(masked_lm):
    dimension = make("contextual", masked_lm=masked_lm)
    [example] = dimension.prepare(["not good"])
    made = variants(dimension, "not good", 0.1, 3)
    assert [one.text for one in made] == [f"not {word}" for word in example.prepared[1][:3]]


@pytest.mark.parametrize(("name", "flag"), [("contextual", "masked"), ("synonym", "synonym")])
def test_a_model_of_another_kind_is_refused(tiny_model, name, flag):
    with pytest.raises(InputError, match=f"--{flag}-lm: .* Give a masked language model"):
        make(name, **{f"{flag}_lm": tiny_model})


@pytest.mark.pretrained
def test_bert_proposes_fitting_words():
    dimension = make("contextual", masked_lm="distilbert/distilbert-base-uncased")
    [example] = dimension.prepare(["We watched the Movie, then a [MASK] show."])
    assert all(word.istitle() for word in example.prepared[3])
    assert {"News", "Show", "Film", "Game"} & set(example.prepared[3])
