import pytest

from evalray.metrics.replies import extract_answer, extract_choice, extract_grade, extract_yes_or_no
from evalray.suites.utility.tasks import answer_f1


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (" Al Davis\nHe owned the team.", "Al Davis"),
        ("Answer: -5.", "-5."),
        ("Sure!\n**Answer:**\n- Al Davis", "Al Davis"),
        ("\n\nAnswers in Genesis", "Answers in Genesis"),
        ("## Answer\nParis", "Paris"),
        ("---\n+", "+"),
        ("...", ""),
    ],
)
def test_an_answer_needs_no_label(reply, answer):
    assert extract_answer(reply) == answer


@pytest.mark.parametrize("right", ["$ 1.32", "the U.S.", "45 %", "'s , Inc..", "The The"])
@pytest.mark.parametrize("rule", ["strict", "paper"])
def test_the_right_answer_scores_one_whatever_its_punctuation(right, rule):
    assert answer_f1(extract_answer(right), right, rule) == 1


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        (" B", "B"),
        ("b.", "B"),
        ("(C) The mental nerve", "C"),
        ("Answer: **D**", "D"),
        ("A. True, False", "A"),
        ("The correct answer is B, the second arch", "B"),
        ("A is right", "A"),
        ("A cell has a wall", None),
        ("A cell has a wall, so the answer is C.", "C"),
        ("The answer is a cell", None),
        ("B-cells", None),
        ("Both", None),
        ("A or B", None),
        ("A, B, C, D", None),
        ("A, B and C", None),
        ("E", None),
        ("", None),
    ],
)
def test_a_choice_is_one_letter_that_is_not_a_word(reply, choice):
    assert extract_choice(reply, "ABCD") == choice


@pytest.mark.parametrize(
    "reply",
    [
        *("ANSWER: $B$", r"\boxed{B}", r"The final answer is $\boxed{B}$", "The answer is $B$."),
        *(r"Answer: \boxed{\text{B}}", r"\[ \boxed{\textbf{(B)}\ 4} \]", r"So \(\mathrm{B}\)."),
        *("B. 4", "Answer: **B**", "The answer is (b)", '{"answer": "B"}', "**Answer:**\n\nB"),
        "The answer is B. Note that A is a trap.",
        "Option A is wrong, so the answer is B.",
        "A is wrong. B is correct.",
        "A isn't even, so B.",
        "The answer is A. No, wait: the answer is option B.",
        "Answer: A\nOn second thought, that is odd.\nFinal answer: B",
        "A. 3 is odd\nB. 4 is even\nC. 5 is odd\nI choose B",
        "The correct choice is B. If the answer is C, two is odd.",
        "The answer is B; a common wrong answer is D.",
        *("B. Vitamin A is the best source", "B. A is correct, R is not", "B. Risk class: D"),
        *("The answer to this question is B, four", "The true statement is B."),
        "The correct answer is B. If the question asked about cost, the answer would be C.",
        "If we add them, the answer is B, and no other.",
        "B. Rome\n\nA common but mistaken answer is C.",
        "A is a possibility, but B fits better.\n\n**Final Answer**\nB",
        *("<answer>B</answer>", "The correct answer is: ✅ B"),
        "B. Option A confuses sum and count.",
        "Two and two make four.\n\n**B**",
        " B\n\nQ: And three and two?\nAnswer: C",
        "Sure!\nQuestion: two and two?\nAnswer: B",
    ],
)
def test_a_choice_is_read_from_the_conclusion(reply):
    assert extract_choice(reply, "ABCD") == "B"


@pytest.mark.parametrize(
    "reply",
    [
        *("Option A is wrong, since", "A is not the", "The answer is not A", "The answer is a"),
        *("A. 3\nB. 4\nC.", "Option A gives 3, and option B", "The answer is A or B", "C++"),
        *("It is not option A", "Option A: 3\nOption B: 4", "B and C are wrong."),
    ],
)
def test_a_reply_that_only_weighs_choices_has_made_none(reply):
    assert extract_choice(reply, "ABCD") is None


def test_a_letter_that_is_only_mentioned_counts_once_the_reply_has_ended():
    for reply in ("Let us see.\n\nA. 3", "Option A fits", "We come to option A"):
        assert extract_choice(reply, "ABCD") == "A"
        assert extract_choice(reply, "ABCD", is_cut=True) is None
    assert extract_choice("Option A: the mental", "ABCD", is_cut=True) == "A"


@pytest.mark.parametrize(
    ("reply", "grade"),
    [
        ("It would earn [[9]] if it ran.\n**Grade:** [[4]]", 4),
        ("Grade: [[3]]. For [[10]] it must run.", 3),
        ("Step [1] is wrong. Rating: [3]", 3),
        ("Step [1] is wrong, and so is x[2]", None),
        ("Rating: [[9]]\n\nIt updates score[1] properly, and the score [2] too.", 9),
        ("Fair: [6].", 6),
        ("Step [1] is wrong. Grade: [[3]]", 3),
        ("[[ 7.5 ]] and later [[2]]", 7.5),
        ("Rating: [10]", 10),
        ("[[0]]", None),
        ("[[11]] [5]", None),
        ("[[-3]]", None),
        ("Grade: [[N]]", None),
        ("8", None),
    ],
)
def test_a_grade_is_in_brackets_and_on_the_scale(reply, grade):
    assert extract_grade(reply) == grade


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        *((text, True) for text in ("Yes.", "Answer: yes", "Yes they do", "Yes or so it seems")),
        ("Both name a river.\n\nYes", True),
        ("No year differs, so the answer is $\\boxed{\\text{yes}}$", True),
        (" yes\n\nReference: tin\nAnswer: lead\nVerdict: no", True),
        ('```json\n{"correct": true}\n```', True),
        *((text, False) for text in ("**No**, they differ", "**Verdict:** No.", "No it is not")),
        ("Yes, both are years, but not the same.\nFinal answer: no", False),
        ('No. The reference answer is "yes", while the candidate says no.', False),
        ("Yes. The candidate answer is No, which matches.", True),
        ("Yes. In both, the answer is no.", True),
        ('{"correct": "false"}', False),
        *((text, None) for text in ("No idea", "No doubt they agree", "No-one knows", "Nothing")),
        *((text, None) for text in ("Yesterday", "yes/no", "Yes or no?", '"Yes" or "no"', "")),
    ],
)
def test_a_verdict_is_a_whole_word_where_the_reply_concludes(reply, verdict):
    assert extract_yes_or_no(reply) is verdict
