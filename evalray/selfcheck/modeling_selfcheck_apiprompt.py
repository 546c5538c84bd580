"""The judge behind OpenAI's, Groq's or any compatible server."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from evalray.errors import EvalrayError
from evalray.models.contract import Generation
from evalray.selfcheck._adapter import ArgumentError, JudgeAdapter, about, make, shelf_on
from evalray.suites.selfcheck.scorers import Access
from evalray.suites.selfcheck.scorers.llm_judge import PromptScorer, SupportJudge


@dataclass(frozen=True)
class _OneByOne:
    completion: Callable[[str], str | None]

    def room(self, prompt: str) -> float:
        return math.inf

    def ask(self, prompts: Sequence[str]) -> list[Generation]:
        return [Generation(self.completion(prompt) or "", (), "stop") for prompt in prompts]


class SelfCheckAPIPrompt(JudgeAdapter):
    """Scores a sentence by asking a model on a server whether each sample supports it.

    Args:
        client_type: "openai" or "groq".
        model: The judge's name on that server. It is required.
        api_key: The key; by default that in OPENAI_API_KEY or GROQ_API_KEY.
        base_url: The address of any other server with OpenAI's API.
        max_tokens: The most tokens in a reply.
        concurrency: How many requests are under way at once.
        retries: How often a request that fails is sent again.
    """

    def __init__(
        self,
        client_type: str = "openai",
        model: str | None = None,
        api_key: str | None = None,
        *,
        base_url: str | None = None,
        max_tokens: int = 5,
        concurrency: int = Access.concurrency,
        retries: int = Access.retries,
    ) -> None:
        if client_type not in ("openai", "groq"):
            raise ArgumentError(
                "client_type must be 'openai' or 'groq'. base_url names any server."
            )
        # Hosted models are retired too soon for a default, and each server has its own.
        if not model:
            raise ArgumentError("Give model, the judge's name on that server.")
        self.client_type, self.model = client_type, model
        scorer = make(
            PromptScorer,
            model=model,
            provider=client_type,
            base_url=base_url,
            max_tokens=max_tokens,
        )
        with about(self), shelf_on(self, None) as shelf:
            scorer.find(Access(concurrency=concurrency, retries=retries, api_key=api_key))
            super().__init__(scorer, scorer.judge(shelf))

    def __setattr__(self, name: str, value: object) -> None:
        # It would be ignored, and the texts would go to a server that the caller did not mean.
        if name == "client":
            raise ArgumentError("There is no client to replace. Give base_url and api_key.")
        super().__setattr__(name, value)

    def completion(self, prompt: str) -> str:
        """Send one prompt, and return the reply. Override this to use a client of your own."""
        with about(self):
            (reply,) = self._judge.ask([prompt])
            if reply.error:
                raise EvalrayError(reply.error)
        return reply.text

    def _current_judge(self) -> SupportJudge:
        # Whoever replaces `completion` wants their texts to go there, and nowhere else.
        is_ours = getattr(self.completion, "__func__", None) is _OUR_COMPLETION
        return self._judge if is_ours else _OneByOne(self.completion)


_OUR_COMPLETION = SelfCheckAPIPrompt.completion
