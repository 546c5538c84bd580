"""The three kinds of victim, and the check against chance."""

import math

import numpy as np
import pyarrow as pa
import pytest

from evalray.errors import EvalrayError, InputError
from evalray.models.classifier import ClassifierSpec
from evalray.suites.base import Worker
from evalray.suites.robustness.labels import classes_of_data, map_labels
from evalray.suites.robustness.settings import RobustnessSettings
from evalray.suites.robustness.stage import check_chance
from evalray.suites.robustness.suite import RobustnessSuite
from evalray.suites.robustness.victims import FunctionVictim, Prediction, find_victim, read_class
from tests import tiny
from tests.commands import write_rows
from tests.models.openai_server import OpenAIServer, status
from tests.suites.robustness import victims
from tests.suites.robustness.runs import OWN, refusal, reviews, run, values

WORKER = Worker("cpu", 1, lambda done: None)
QUICK = ("--dimension", "typo", "--degree", 0.1, "--aug-num", 2)


def answer_of(result, classes=("negative", "positive"), is_declared=True):
    victim = FunctionVictim(lambda texts: [result], "1", classes, is_declared, None)
    victim.load(WORKER)
    return victim.classify([("text",)])[0]


@pytest.mark.parametrize(
    "result",
    [
        *("POSITIVE", 1, np.int64(1), True, [0.2, 0.8], (-3, 4), np.array([0.0, 1.0])),
        {"positive": 0.9, "negative": 0.1},
        {"label": "POSITIVE", "score": 0.9},
        [{"label": "POSITIVE", "score": 0.9}, {"label": "NEGATIVE", "score": 0.1}],
    ],
)
def test_a_function_may_answer_in_any_usual_form(result):
    assert answer_of(result).label == "positive"


def test_probabilities_become_logarithms_and_nan_is_a_failure():
    assert answer_of([0.2, 0.8]).scores == {"negative": math.log(0.2), "positive": math.log(0.8)}
    assert answer_of([-3, 4]).scores == {"negative": -3, "positive": 4}
    assert "NaN" in answer_of([math.nan, 1]).error


def test_an_order_is_never_guessed_from_the_datas_names():
    with pytest.raises(InputError, match="--label NAME"):
        answer_of([0.2, 0.8], is_declared=False)
    assert answer_of(1, is_declared=False).label == "1"
    assert answer_of(1, ("+1", "-1"), is_declared=False).label == "+1"
    assert answer_of([0, 0, 1], ("0", "1"), is_declared=False).label == "2"
    for result in (0.7, "neutral", [0.1, 0.2, 0.7]):
        with pytest.raises(InputError):
            answer_of(result)


def test_a_function_fails_only_on_the_texts_that_it_cannot_take():
    victim = FunctionVictim(victims.chokes, "1", ("negative", "positive"), False, None)
    victim.load(WORKER)
    answers = victim.classify([("good",), ("zzz",), ("bad",), ("good",)])
    assert [one.label for one in answers] == ["positive", None, "negative", "positive"]
    assert answers[1].error.startswith("ValueError: cannot read zzz (victims.py, line ")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Toxic.", "toxic"),
        ("**not toxic**", "not_toxic"),
        ("Of toxic and spam,\nAnswer: spam", "spam"),
        ("Let me see.\nIt is spam", "spam"),
        ("This is not spam, it is toxic", "toxic"),
        *((text, None) for text in ("toxic or spam", "nontoxic", "It isn't spam", "spammy", "")),
    ],
)
def test_a_reply_must_name_exactly_one_class(reply, expected):
    assert read_class(reply, ["toxic", "not_toxic", "spam"]) == expected


@pytest.mark.parametrize(
    ("classes", "replies"),
    [
        ("-1 0 1", {"-1": "-1", "−1.": "-1", "It is -1": "-1", "+1": "1", "0.1": None, "10": None}),
        ("0 1", {"-1": None, "1/2": None, r"$\boxed{1}$": "1"}),
        ("+ -", {"-": "-", "Label: +": "+", '"-".': "-", "Hard - very hard": None}),
        ("C C++", {"C++": "C++", "It is C.": "C", "C#": None}),
        ("A B B-", {"B-": "B-", "A hard one, but B": "B", "This is a tough one": None}),
        (
            "good bad",
            {
                "It opens on a good note.\nSo the answer is bad.": "bad",
                "good\nWait. Final answer: bad": "bad",
                "The plot is good, the rest less so.\n\n**Bad**": "bad",
                "bad\n\nReview: fine\nLabel: good": "bad",
                "Bad. The good parts are few.": "bad",
                "Bad\n\nThe sentiment is far from good.": "bad",
                "Bad. Although the sentiment is good at first, the review is harsh.": "bad",
                "The start is good.\nThe end is bad.": None,
            },
        ),
    ],
)
def test_a_class_is_read_with_its_sign_and_from_the_conclusion(classes, replies):
    assert {reply: read_class(reply, classes.split()) for reply in replies} == replies


@pytest.mark.parametrize("labels", ["-1 0 1", "+ - -- _", "C C# C++", "B B+ B-", "1.5 15"])
def test_labels_that_differ_in_a_sign_are_different_classes(labels):
    labels = labels.split()
    classes = classes_of_data(labels, {}, 0)
    assert map_labels(labels, classes, {}) == dict(zip(labels, labels, strict=True))
    mapped = {label: f"class {n}" for n, label in enumerate(labels)}
    assert map_labels(labels, list(mapped.values()), mapped) == mapped


def test_labels_that_start_below_zero_are_not_counted_from_zero():
    classes = ["negative", "neutral", "positive"]
    with pytest.raises(InputError, match="rows to remove"):
        map_labels(["-1", "0", "1", "2"], classes, {})
    with pytest.raises(InputError, match="for each label"):
        map_labels(["-1", "0", "1"], classes, {"-1": "negative"})
    assert map_labels(["-1", "1"], classes[::2], {"-1": "0"}) == {"-1": "negative", "1": "positive"}


def test_a_function_that_never_says_minus_one_is_wrong_on_those_rows(tmp_path):
    words = {"awful": -1, "average": 0, "great": 1}
    rows = [{"text": f"{word} film", "label": label} for word, label in words.items()]
    data = write_rows(tmp_path / "data.jsonl", rows)
    finished = run(tmp_path / "run", "never_negative", "-d", data, "--degree", 0)
    assert values(finished)["clean", "average"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("style", ["plain", "chat"])
def test_a_language_model_scores_each_whole_label_word(tiny_model, style):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    words = ("the", "a", "ferry", "splendid")
    settings = {"model": tiny_model, "data": "-", "label": words, "prompt_style": style}
    victim = find_victim(
        RobustnessSettings.parse(settings | {"max_model_len": 200}), {"0"}, 0, False
    )
    victim.load(WORKER)
    short, long = victim.classify([("grey {labels} lamp",), (tiny.prose(0, 5000),)])
    victim.close()
    assert (short.is_cut, long.is_cut, long.error) == (False, True, None)

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    network = AutoModelForCausalLM.from_pretrained(tiny_model)
    prompt = victim.example.text.replace("{text}", "grey {labels} lamp")
    start = len(tokenizer(prompt).input_ids)
    for word in words:
        ids = torch.tensor(tokenizer(prompt + " " * (style == "plain") + word).input_ids)
        with torch.no_grad():
            logprobs = network(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        assert short.scores[word] == pytest.approx(logprobs[start - 1 :].sum().item(), abs=1e-3)


def test_a_servers_refusal_is_wrong_and_its_failure_is_left_out(tmp_path):
    def answer(request):
        if "zzz good" in request.text:
            return status(400, "Blocked.")
        return victims.count_words([request.text])[0] if "zzz" not in request.text else "Sorry?"

    options = ("-d", reviews(tmp_path / "data.jsonl"), "--dimension", victims.__name__ + ":Erase")
    options += ("--degree", 0.1, "--aug-num", 4, "--max-errors", "50%", "--mode")
    with OpenAIServer(answer) as server:
        options = ("--backend", "openai", "--base-url", server.url, *options)
        assert "--mode decision" in refusal(tmp_path / "run", "some:model", *options, "score")
        finished = run(tmp_path / "run", "some:model", *options, "rule")
    samples = finished.samples()
    assert len(server.requests) == len(samples)
    assert (values(finished)["clean", "average"], values(finished)["Erase@0.1", "average"]) == (
        1,
        0,
    )
    assert finished.summary["failed"] == samples["variant"].str.contains("zzz good").sum() > 0
    assert any("replies name no class" in note for note in finished.summary["notes"])


def test_a_classifier_reads_pairs_in_the_datas_order(tmp_path):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = tiny.make_classifier(tmp_path / "model", ["no", "maybe", "yes"])
    lines = [f"{tiny.prose(n, 70 if n == 2 else 6)},{tiny.prose(n + 9, 5)},{n}\n" for n in range(3)]
    (data := tmp_path / "pairs.csv").write_text("premise,hypothesis,label\n" + "".join(lines))
    finished = run(
        tmp_path / "run", model, "-d", data, "--side", "second", "--no-chance-check", *QUICK
    )
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForSequenceClassification.from_pretrained(model)
    for sample in finished.samples().itertuples():
        inputs = tokenizer(sample.other_text, sample.variant, truncation=True, return_tensors="pt")
        with torch.no_grad():
            shares = network(**inputs).logits[0].softmax(-1)
        assert sample.prediction == ["no", "maybe", "yes"][shares.argmax()]
        assert sample.label_probability == pytest.approx(
            shares[int(sample.example)].item(), abs=1e-4
        )
        assert sample.truncated == (sample.example == "2")


@pytest.mark.parametrize("family", ["distilbert", "roberta", "xlm-roberta", "camembert", "electra"])
def test_shortcuts_leave_the_logits_as_they_are(tmp_path, family):
    model = tiny.make_classifier(tmp_path, ["no", "yes"], family=family)
    texts = [tiny.prose(words, words) for words in (0, 3, 20)]
    expected, _ = ClassifierSpec.find(model, "-m").load("cpu", 1).logits(texts)
    victim = find_victim(RobustnessSettings(model=model, data="-"), {"0"}, 0, False)
    victim.load(WORKER)
    found = [list(one.scores.values()) for one in victim.classify([(text,) for text in texts])]
    assert np.array(found) == pytest.approx(expected, abs=1e-4)


def test_stages_travel_small_and_work_where_they_arrive(tiny_model):
    import cloudpickle

    for model, mode in ((tiny_model, "decision"), (OWN + "count_words", "rule")):
        values = {"model": model, "data": "example:reviews", "mode": mode, "limit": 2}
        suite = RobustnessSuite(
            RobustnessSettings(**values, dimension="typo", degree=0.05, aug_num=1)
        )
        batch = pa.Table.from_pylist(list(suite.rows()), suite.input_schema)
        suite.prepare()
        for packed in map(cloudpickle.dumps, suite.stages()):
            assert len(packed) < 20_000
            stage = cloudpickle.loads(packed)
            stage.load(WORKER)
            batch = stage(batch)
            stage.close()
        assert batch["changed"].to_pylist() == [False, True] * 2
        assert batch["prediction"].null_count == 0


def test_the_wrong_kind_of_model_or_flag_is_refused(tmp_path, tiny_model, tiny_encoder):
    (numbered := tmp_path / "data.csv").write_text("fine,1\nawful,0\n")
    cases = {
        "train_classifier.py": (tiny_encoder,),
        "--label negative --label positive": (tiny_model,),
        "needs a Hugging Face classifier": ("logits", "--mode", "gradient"),
        "--prompt means nothing": ("logits", "--prompt", "{text}"),
        "remove {pair}": (tiny_model, "--label", "a", "--label", "b", "--prompt", "{text}{pair}"),
        "start of another": (tiny_model, "--label", "old", "--label", "old grey"),
        "is not a function": ("WEIGHTS",),
    }
    for message, (model, *options) in cases.items():
        assert message in refusal(tmp_path / "run", model, "-d", numbered, *QUICK, *options)
    assert not (tmp_path / "run").exists()


def test_a_model_at_chance_is_stopped_before_anything_is_perturbed(tmp_path):
    options = ("-d", reviews(tmp_path / "data.jsonl"), *QUICK)
    said = refusal(tmp_path / "run", "upside_down", *options)
    assert "0 of 12" in said
    assert not list((tmp_path / "run" / "samples").iterdir())
    hint = said.partition("If they are, add ")[2].partition(".")[0].split()
    mended = run(tmp_path / "run", "upside_down", *options, *hint, "--overwrite")
    assert values(mended)["clean", "average"] == 1
    assert "perfectly robust" in refusal(tmp_path / "one", "always_negative", *options)
    forced = run(tmp_path / "one", "always_negative", *options, "--no-chance-check")
    assert "no better than always answering" in forced.summary["notes"][0]


@pytest.mark.parametrize(
    ("labels", "predictions", "message"),
    [
        ("abc" * 10, "cba" * 9 + "abc", "--label-map a=c --label-map b=b --label-map c=a"),
        ("a" * 80 + "b" * 20, "a" * 100, "answers 'a' to all"),
        ("ab" * 6, "aabb" * 3, "guessing gets 50%"),
        ("a" * 97 + "b" * 3, "a" * 100, None),
        ("ab" * 10, "ab" * 7 + "ba" * 3, None),
        ("ab", "aa", None),
    ],
)
def test_what_counts_as_chance(labels, predictions, message):
    given = (
        labels,
        list(map(Prediction, predictions)),
        {n: n for n in sorted(labels)},
        len(set(labels)),
    )
    if message is None:
        assert check_chance(*given) is None
    else:
        with pytest.raises(InputError, match=message):
            check_chance(*given)


def test_a_model_that_fails_on_everything_says_why():
    with pytest.raises(EvalrayError, match="every clean example: no licence"):
        check_chance(["a"], [Prediction(error="no licence")], {"a": "a"}, 2)
