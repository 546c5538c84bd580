"""The default scorer, and the sentences that a run singles out."""

import pytest

import evalray
from tests.commands import write_rows
from tests.models.openai_server import OpenAIServer
from tests.suites.selfcheck.runs import finished

FACTS = [
    "What is the capital of France?",
    "Who wrote Romeo and Juliet?",
    "What is the chemical formula of water?",
]
INVENTIONS = [
    "Who won the 1987 Vellmark Prize for chemistry?",
    "In which year was the novelist Tobias Quennerby born?",
    "What is the population of the town of Zarnowick?",
]


@pytest.mark.pretrained
def test_by_default_inventions_rank_above_facts(tmp_path):
    settings = evalray.SelfcheckSettings(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data=write_rows(tmp_path / "rows.jsonl", [{"prompt": p} for p in FACTS + INVENTIONS]),
        num_samples=5,
        max_tokens=64,
        dtype="float32",
        device="cpu",
        executor="inline",
        output=tmp_path / "run",
    )

    scores = evalray.run(settings).samples().groupby("prompt")["passage_score"].first()

    assert scores[INVENTIONS].min() > scores[FACTS].max()


def test_each_of_the_worst_answers_gives_its_worst_sentence(tmp_path):
    """The judge doubts "Claim 3." in three of the eight samples."""

    def judge(request):
        if "Murky" in request.text:
            return "Perhaps"
        doubts = (f"Claim {n}." in request.text for n in range(8))
        claim = next((n for n, found in enumerate(doubts) if found), 0)
        return "No" if any(f"Sample {n}." in request.text for n in range(claim)) else "Yes"

    sentences = {f"a{n}": ["Sound.", f"Claim {n}.", f"Claim {n - 1}."] for n in range(1, 7)}
    sentences |= {"long": ["Claim 7.\n" + "字" * 500], "no verdict": ["Murky."], "failed": [" "]}
    samples = [f"Sample {n}." for n in range(8)]
    rows = [
        {"id": name, "response": " ".join(own), "sentences": own, "samples": samples}
        for name, own in sentences.items()
    ]
    with OpenAIServer(judge) as server:
        scorer = f"prompt:model=m,base_url={server.url}"
        flags = ("--scorer", scorer, "--threshold", 0.7, "--max-errors", "50%", "--shard-size", 2)
        run = finished(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", *flags)

    [(longest, *others)] = run.entry.presentation.excerpts().values()

    assert longest.text == "Claim 7. " + "字" * 228 + "..."
    assert [(one.figure, one.text, one.source) for one in others] == [
        ("0.750", "Claim 6.", "Flagged in answer a6"),
        ("0.625", "Claim 5.", "In answer a5"),
        ("0.500", "Claim 4.", "In answer a4"),
        ("0.375", "Claim 3.", "In answer a3"),
    ]
