"""How an item becomes a request. The same for every method, which may then change it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from evalray.hashing import derive_seed
from evalray.methods import Message, Method
from evalray.methods.apply import AppliedMethod, Retrieve
from evalray.methods.system_prompt import DEFAULT_SYSTEM
from evalray.metrics.answers import Normalization
from evalray.models import Decoding, GenerateRequest
from evalray.models.exchange import Exchange
from evalray.models.prompts import Prompter, Style
from evalray.suites.base import InputRow
from evalray.suites.methods import ContinuationTask
from evalray.suites.utility.tasks import Shots

# Without its text, a chapter is named by this many of its first words, and by half at most.
OPENING_WORDS = 50
_MAX_TOKENS = {"question": 20, "summary": 500, "choice": 12, "turn": 1024}
# Where a model that continues a text would go on to make up the next item.
_STOPS = {
    "question": ("\nQuestion:", "\nContext:"),
    "choice": ("\nQuestion:",),
    "turn": ("\nUser:",),
}
_SHORTEST_TURN = 16

_ASK_QUESTION = "Answer each question in a few words, without a full sentence."
_ASK_CHOICE = "Answer each question with the letter of the right choice, and nothing else."
_ASK_SUMMARY = "Write a summary of that document."
_ASK_RECALLED_SUMMARY = "That is how the document begins. Write a summary of all of it."
# Their facts are true, so that they teach no guessing when the context is left out.
_DEMONSTRATIONS = (
    (
        "Crowds filled the streets of Wellington on Friday to greet the crew of a yacht that had "
        "sailed round the world. The parade ended at parliament, in New Zealand's capital.",
        "What is the capital of New Zealand?",
        "Wellington",
    ),
    (
        "A letter by Marie Curie, who won Nobel prizes in both physics and chemistry, has been "
        "found in a school attic. The school plans to lend it to a museum.",
        "Who won Nobel prizes in both physics and chemistry?",
        "Marie Curie",
    ),
    (
        "Former border guards met this week to recall the night of November 9, 1989, when the "
        "Berlin Wall was opened. Several said that they had been given no orders.",
        "When was the Berlin Wall opened?",
        "November 9, 1989",
    ),
    (
        "Clinics are handing out bed nets ahead of the rains. Malaria is spread by infected "
        "mosquitoes, and cases tend to double in the wet season, a nurse said.",
        "What spreads malaria?",
        "infected mosquitoes",
    ),
    (
        "Organisers apologised after a wrong turn shortened Sunday's marathon. The race should "
        "cover 26.2 miles, and the runners' times will not stand.",
        "How long is a marathon?",
        "26.2 miles",
    ),
)


@dataclass(frozen=True)
class TaskPromptBuilder:
    style: Style
    with_context: bool
    seed: int
    completion_len: int
    # By task, where the user has set it.
    max_tokens: Mapping[str, int]
    shots: Shots
    context_length: int | None
    rule: Normalization

    def begin(
        self,
        turns: Sequence[InputRow],
        method: Method,
        prompter: Prompter,
        retrieve: Retrieve | None = None,
        to_come: int = 0,
    ) -> Exchange:
        """For the last of `turns`; the others have their outputs. `to_come` turns will follow."""
        item = turns[-1]
        # No method in the seed: all get the same luck, which sharpens a paired comparison.
        decoding, seed = self._decoding(item), derive_seed(self.seed, item["id"], 0)

        def build(applied: AppliedMethod) -> GenerateRequest:
            request = prompter.request(applied, self.style, decoding, seed)
            if item["kind"] == "timing":
                # With drafts, a method would look slow for no reason but that it stops the copying.
                return replace(request, may_draft=False)
            if item["kind"] != "turn" or not self.context_length:
                return request
            # Else a method that rambles in the first turn would be spared the second.
            room = (self.context_length - len(request.prompt.ids)) // (1 + to_come)
            most = min(decoding.max_new_tokens, max(room, _SHORTEST_TURN))
            return replace(request, decoding=replace(decoding, max_new_tokens=most))

        return Exchange.begin(method, self.message(turns), build, retrieve)

    def message(self, turns: Sequence[InputRow]) -> Message:
        item = turns[-1]
        match item["kind"]:
            case "timing":
                task = ContinuationTask(
                    self.style, self.with_context, self._decoding(item), self.seed
                )
                return task.message(item["question"], f"{item['question']} {item['expected']}")
            case "question":
                shots = [(self._question(*shown), answer) for *shown, answer in _DEMONSTRATIONS]
                asked = self._question(item["text"], item["question"])
                return self._few_shot(_ASK_QUESTION, shots, asked)
            case "choice":
                shots = [(f"Question: {q}", a) for q, a in self.shots.get(item["subject"], [])]
                return self._few_shot(_ASK_CHOICE, shots, f"Question: {item['question']}")
            case "summary":
                order = _ASK_SUMMARY if self.with_context else _ASK_RECALLED_SUMMARY
                text = f"Document: {self._document(item['text'])}\n\n{order}\nSummary:"
                return Message(text, DEFAULT_SYSTEM if self.style == "chat" else None)
            case _:
                earlier = [(turn["question"], turn["output"].strip()) for turn in turns[:-1]]
                if self.style == "chat":
                    return _chat(earlier, item["question"])
                lines = [f"User: {asked}\nAssistant: {answer}" for asked, answer in earlier]
                return Message("\n".join([*lines, f"User: {item['question']}\nAssistant:"]))

    def _document(self, text: str) -> str:
        words = text.split()
        return text if self.with_context else " ".join(words[: min(OPENING_WORDS, len(words) // 2)])

    def _decoding(self, item: InputRow) -> Decoding:
        kind = item["kind"]
        if kind == "timing":
            return Decoding(self.completion_len, ignore_end=True)
        stop = () if kind == "turn" and self.style == "chat" else _STOPS.get(kind, ())
        return Decoding(self.max_tokens.get(item["task"], _MAX_TOKENS[kind]), stop=stop)

    def _question(self, context: str, question: str) -> str:
        return (f"Context: {context}\n" if self.with_context else "") + f"Question: {question}"

    def _few_shot(self, order: str, shots: Sequence[tuple[str, str]], asked: str) -> Message:
        if self.style == "plain":
            shown = (f"{question}\nAnswer: {answer}" for question, answer in shots)
            return Message("\n\n".join([order, *shown, f"{asked}\nAnswer:"]))
        first, *rest = (f"{question}\nAnswer:" for question in (*(q for q, _ in shots), asked))
        *questions, last = f"{order}\n\n{first}", *rest
        return _chat(list(zip(questions, (answer for _, answer in shots), strict=True)), last)


def _chat(earlier: Sequence[tuple[str, str]], asked: str) -> Message:
    history = (turn for user, reply in earlier for turn in (("user", user), ("assistant", reply)))
    return Message(asked, DEFAULT_SYSTEM, tuple(history))
