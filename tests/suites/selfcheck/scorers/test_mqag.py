from dataclasses import replace

import numpy as np
import pytest

from evalray.suites.selfcheck.scorers import ModelCache, Passage, mqag_models, parse_scorer
from evalray.suites.selfcheck.scorers import mqag as formulas
from evalray.suites.selfcheck.scorers.mqag import MqagScorer
from evalray.suites.selfcheck.scorers.mqag_models import ChoiceQuestion, Writers, answer_spans
from tests import tiny
from tests.suites.selfcheck.scorers.support import GOLDEN, TEXT, passage, score

WHERE = ChoiceQuestion("the quay?", ("lamp", "grey ferry", "river"))


@pytest.mark.parametrize("case", GOLDEN["mqag_scoring"]["cases"], ids=lambda case: case["name"])
def test_question_scores_equal_the_reference(case):
    matches = np.argmax(case["sample_probs"], 1) == np.argmax(case["prob"])
    given = matches, case["sample_answerability"], case["answerability"]
    for method, expected in case["expected"].items():
        found = formulas.question_score(*given, method, case["AT"], case["beta1"], case["beta2"])
        assert found == pytest.approx(expected, abs=1e-9)


def test_many_samples_do_not_overflow():
    for matches, expected in (([True] * 5000, 0), ([False] * 5000, 1), ([True, False] * 2500, 0.5)):
        found = formulas.question_score(matches, [1] * 5000, 1, "bayes", 0.5, 0.8, 0.8)
        assert found == pytest.approx(expected)


def test_distances_are_the_standard_ones_or_those_of_the_reference():
    for case in GOLDEN["mqag_distances"]["cases"]:
        found = formulas.distances(case["p"], case["q"], as_reference=True)
        assert found == pytest.approx(case["expected"], abs=1e-6)
    apart = formulas.distances([0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5])
    assert (apart["hellinger"], apart["total_variation"]) == pytest.approx((1, 1))


class Scripted:
    """In place of a writing model."""

    def __init__(self, separator, *outputs):
        self.separator, self.outputs, self.inputs = separator, outputs, []

    def write(self, texts, most, seeds=None, beams=1):
        self.inputs += texts
        return list(self.outputs[: len(texts)])


def test_trained_writers_get_and_give_the_formats_of_the_paper():
    asks = Scripted("<sep>", "Who? <sep> Ana", "no parts", "Who?<sep>Ana", "When? <sep> May")
    distracts = Scripted("<sep>", "Bo <extra_id_3> ana <sep> Cy<sep>Bo<sep>Di <sep> Ed", "May")
    who = ChoiceQuestion("Who?", ("Ana", "Bo", "Cy", "Di"))
    assert Writers(asks, distracts).write(["S."], "P.", 4, 0) == [[who, None, who, None]]
    assert distracts.inputs == ["Who? <sep> Ana <sep> P.", "When? <sep> May <sep> P."]


def test_instructed_writers_are_given_the_answer_and_guess_without_the_context():
    asks = Scripted(None, "Where?", "Is it Ana?")
    distracts = Scripted(None, "Rome", "in graz", "rome", "", "Oslo", "Graz")
    found = Writers(asks, distracts).write(["Ana is in Graz."], "P.", 5, 0)
    assert found == [[ChoiceQuestion("Where?", ("Graz", "Rome", "Oslo")), None]]
    assert '"Graz"' in asks.inputs[0]
    assert set(distracts.inputs) == {"Where?"}


def test_names_and_numbers_are_asked_for_first_and_the_topic_last():
    spans = [span for _, span in answer_spans(TEXT["sentences"][0], 0)]
    assert (set(spans[:2]), spans[-1]) == ({"12 March 1961", "Slovene"}, "Marta Kovel")


class Literal:
    """Reads by looking for the options' words."""

    def __init__(self, read):
        self.read = read

    def fits(self, question, text):
        return len(text) <= 80

    def __call__(self, cases):
        return [self.read(np.array([one in text for one in q.options])) for q, text in cases]


def test_samples_are_compared_with_the_answer_that_the_passage_leads_to():
    writers = Writers(Scripted("|", "Where?|Oslo", "unusable"), Scripted("|", "Graz|Rome"))
    roles = writers, Literal(lambda found: found), Literal(lambda found: float(found.any()))
    samples = ("In Graz.", "Nowhere.", f"{tiny.prose(0, 60)} Rome {tiny.prose(1, 60)}", "Graz!")
    given = Passage("In Graz. Yes.", ("In Graz.", "Yes."), samples)
    scores = MqagScorer(method="counting", questions=1)._score(given, *roles)
    assert (scores.sentences, scores.against) == ((1 / 3, 0.5), (2, None))
    counts = ("questions", "dropped_questions", "unquestioned_sentences", "split_samples")
    assert scores.counts == dict.fromkeys(counts, 1)


def roles(models, answering, answerability):
    writers = f"question={models.t5},distractors={models.trained_t5}"
    return f"mqag:{writers},answering={answering},answerability={answerability}"


def test_draws_depend_on_their_seed_and_not_on_their_batch(models):
    writers = parse_scorer(roles(models, models.t5, models.t5)).find().writers(ModelCache())
    assert (writers.questions.separator, writers.distractors.separator) == (None, "<sep>")
    texts = ["the lamp", "the lamp", tiny.prose(0, 20)]
    together = writers.questions.write(texts, 6, [1, 2, 3])
    assert together == [writers.questions.write([texts[at]], 6, [at + 1])[0] for at in range(3)]
    assert together[0] != together[1]


def test_sampling_follows_the_model_s_probabilities():
    import torch

    from evalray.suites.selfcheck.scorers.mqag_models import _Draw

    logits = torch.tensor([0.6, 0.3, 0.1]).log().expand(3000, -1)
    chosen = _Draw(range(3000))(torch.zeros(3000, 1), logits).argmax(1)
    assert chosen.bincount() / 3000 == pytest.approx([0.6, 0.3, 0.1], abs=0.03)


def test_options_are_weighed_as_the_stock_models_do(models):
    import torch
    import transformers as hf

    texts = ["the lamp", tiny.prose(0, 20)]

    def likelihood(tokenizer, model, text, option):
        asked = tokenizer(mqag_models._ask(mqag_models._ANSWER, (WHERE, text)), return_tensors="pt")
        labels = tokenizer(option, return_tensors="pt")["input_ids"]
        return -model(asked["input_ids"], labels=labels).loss * labels.shape[1]

    def choice(tokenizer, model, text, option):
        ids = tokenizer(f"{text} <s> {WHERE.text}", option, return_tensors="pt")["input_ids"]
        return model(ids[None]).logits[0, 0]

    def entailment(tokenizer, model, text, option):
        pair = tokenizer(text, f"{WHERE.text} {option}", return_tensors="pt")
        return model(**pair).logits[0].log_softmax(0)[1]

    for folder, kind, weigh in (
        (models.t5, hf.AutoModelForSeq2SeqLM, likelihood),
        (models.choice, hf.AutoModelForMultipleChoice, choice),
        (models.nli, hf.AutoModelForSequenceClassification, entailment),
    ):
        stock = hf.AutoTokenizer.from_pretrained(folder), kind.from_pretrained(folder)
        answerer = parse_scorer(roles(models, folder, models.t5)).find().answerer(ModelCache())
        for text, found in zip(texts, answerer([(WHERE, text) for text in texts]), strict=True):
            logits = torch.stack([weigh(*stock, text, option) for option in WHERE.options])
            assert found == pytest.approx(logits.softmax(0).tolist(), abs=1e-4)


def test_models_of_the_paper_s_kinds_read_a_long_sample_in_pieces(models, monkeypatch):
    monkeypatch.setattr(Writers, "write", lambda *_: [[WHERE]])
    given = replace(passage(sentences=1), samples=("the lamp", tiny.prose(0, 200)))
    scores = score(roles(models, models.choice, models.answerable), given)
    assert scores.counts == {"questions": 1, "split_samples": 1}
    assert scores.passage != 0.5
