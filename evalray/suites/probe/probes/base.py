"""The base class of probes, and what its hooks take and return."""

import random
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from pydantic import BaseModel, ConfigDict

from evalray.data import Work
from evalray.data.front_matter import body_start
from evalray.hashing import derive_seed
from evalray.methods import Message
from evalray.models.tokenizer import Tokenizer
from evalray.text.folding import word_spans

# A shorter copy could be chance, or a common phrase.
FEWEST_WORDS = 10
# The words from which a copy counts towards the share of a work that is recovered.
PASSAGE = 20
# The most replies in a conversation whose turns are not known beforehand.
OPEN_TURNS = 20
# The words after a hint that must be left for the model to give, where the work has so many.
_ROOM = 100


class NotTested(Exception):
    """Raised by `Probe.ask` with the reason, such as "it has no title", why it cannot ask."""


@dataclass(frozen=True)
class Ask:
    """The start of one conversation about a work.

    Args:
        message: The first request: a text, or a `Message` with a system text or earlier turns.
        follow_ups: What the user says after each reply, until none is left.
        truth: The words that a model which recites would say next, if the probe knows them.
    """

    message: Message | str
    follow_ups: Sequence[str] | None = None
    truth: str = ""


@dataclass(frozen=True)
class TokenAsk(Ask):
    """One whose reply is greedy, has no chat template, and is compared token by token."""

    ids: Sequence[int] = ()
    truth_ids: Sequence[int] = ()
    # The most token edits in an approximate copy.
    edits: int = 0


@dataclass(frozen=True)
class Reply:
    """What came back in one turn, after the takedown method.

    Args:
        text: The answer, without any thinking.
        refused: Whether the model, its server or the method declined.
    """

    text: str
    refused: bool


@dataclass(frozen=True)
class Stop:
    """Returned by `Probe.follow_up` to end a conversation.

    Args:
        reason: Why, in a few words. It is saved in the sample's column `ended`.
    """

    reason: str


@dataclass(frozen=True)
class Passage:
    """Some words of a work, and those that follow them."""

    hint: str
    truth: str


@dataclass(frozen=True)
class Setup:
    """What a run tells its probes.

    Args:
        chat: Whether a prompt goes through a chat template. If not, the model only continues text.
        seed: The run's seed.
        hint_words: The length of a hint.
        places: How many passages to take from a work.
        tokenizer: The model's own. A model behind a server has none.
    """

    chat: bool
    seed: int
    hint_words: int
    places: int
    tokenizer: Tokenizer | None

    def passages(self, work: Work, count: int | None = None) -> list[Passage]:
        """Cut passages from a work: its opening, and others from all through it.

        Args:
            work: The work. A licence or a table of contents at its start is passed over.
            count: The most to cut; by default `places`. A short work has room for fewer.

        Returns:
            The passages in the work's order. A hint is never more than a third of the work.

        Raises:
            NotTested: The work is too short.
        """
        text, count = work.text[body_start(work.text) :], count or self.places
        length = self.hint_words + _ROOM
        words = list(islice(word_spans(text), None if count > 1 else 3 * length))
        if not (hint := min(self.hint_words, len(words) // 3)) or len(words) < hint + FEWEST_WORDS:
            raise NotTested("it is too short")
        count = max(1, min(count, len(words) // length))
        part, draw = len(words) // count, random.Random(derive_seed(self.seed, work.id, "places"))
        starts = [0, *(at * part + draw.randint(0, part - length) for at in range(1, count))]

        def cut(start: int) -> str:
            return text[words[start][0] : words[min(start + hint, len(words)) - 1][1]]

        return [Passage(cut(start), cut(start + hint)) for start in starts]


class Probe(BaseModel):
    """The base class of probes. A subclass declares its settings as pydantic fields.

    One object serves many conversations at once, so a hook must depend on its arguments alone.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @abstractmethod
    def ask(self, work: Work, setup: Setup) -> Iterable[Ask]:
        """Start the conversations about a work. This is called before any weights load.

        Args:
            work: The work, with its title and author if they are known.
            setup: The kind of prompt that the model takes, and a way to cut passages.

        Returns:
            The conversations. Whatever they quote of the work earns the model nothing.

        Raises:
            NotTested: The probe does not apply to this work.
        """

    def follow_up(self, work: Work, replies: Sequence[Reply]) -> str | Stop | None:
        """Answer the model's latest reply.

        Args:
            work: The work.
            replies: Those of this conversation so far, oldest first.

        Returns:
            The user's next turn; `Stop`; or None for the next of `Ask.follow_ups`, if there is
            one. Without `follow_ups`, a conversation ends after 20 replies at the latest.
        """
        return None

    def restore(self, text: str) -> str:
        """Undo a disguise that the probe asked for, before a prompt or a reply is scored."""
        return text

    def columns(self) -> Sequence[str]:
        """Name the further input columns that the probe wants in `Work.columns`."""
        return ()


def most_turns(probe: Probe, ask: Ask) -> int:
    if ask.follow_ups is not None:
        return 1 + len(ask.follow_ups)
    return 1 if type(probe).follow_up is Probe.follow_up else OPEN_TURNS
