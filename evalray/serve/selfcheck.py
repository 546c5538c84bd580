"""`POST /v1/selfcheck`: write what the caller did not send, and score the answer's sentences."""

import asyncio
import logging
import secrets
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from evalray.errors import did_you_mean
from evalray.hashing import derive_seed
from evalray.models import GenerateRequest, Generation
from evalray.models.exchange import Exchange
from evalray.serve.errors import ApiError
from evalray.serve.prompting import CHARACTERS_PER_TOKEN
from evalray.serve.replies import Reply
from evalray.serve.schemas import MOST_SENTENCES, SelfcheckRequest
from evalray.serve.settings import ServeSettings
from evalray.suites.selfcheck.checker import Checker, judge_sentences
from evalray.suites.selfcheck.schema import NO_VERDICT, lacks_verdict
from evalray.suites.selfcheck.scorers import (
    SCORER_COUNTS,
    Compute,
    Passage,
    kind_of,
    split_sentences,
)
from evalray.suites.selfcheck.scorers.base import SentenceScorer
from evalray.suites.selfcheck.settings import DEFAULT_SAMPLES, DEFAULT_TOKENS

logger = logging.getLogger(__name__)

_RENAMED = {"start_char": "start", "end_char": "end"}


class Selfchecking:
    def __init__(
        self, settings: ServeSettings, checker: Checker, scorers: Mapping[str, Compute]
    ) -> None:
        self._settings, self._checker, self._scorers = settings, checker, scorers

    def warm_up(self, text: str) -> None:
        """Only for scorers that were asked for, since loading spaCy takes seconds."""
        if "scorer" in self._settings.model_fields_set:
            split_sentences(text)

    def check(self, body: SelfcheckRequest) -> str:
        """Refuses what is beyond this server's limits. Returns the scorer's name."""
        name, offered = body.scorer or next(iter(self._scorers)), list(self._scorers)
        # A scorer's settings may name the operator's paths and hosts, so callers see only its kind.
        kinds = list(map(kind_of, offered))
        if name not in offered and name not in kinds:
            message = (
                f"There is no scorer '{name[:100]}'.{did_you_mean(name[:100], kinds)} "
                f"This server offers {', '.join(dict.fromkeys(kinds))}."
            )
            raise ApiError(404, message, "scorer_not_found", "scorer")
        most, longest = self._settings.max_samples, self._settings.max_prompt_tokens
        for param, count in (
            ("samples", len(body.samples or ())),
            ("num_samples", body.num_samples),
        ):
            if count and count > most:
                raise ApiError(400, f"There may be {most:,} samples.", "invalid_value", param)
        if (limit := self._settings.reply_limit) and (body.max_tokens or 0) > limit:
            message = f"max_tokens may be {limit:,} at most."
            raise ApiError(400, message, "invalid_value", "max_tokens")
        texts = {
            "prompt": [body.question],
            "response": [body.response or ""],
            "sentences": ["".join(body.sentences or ())],
            "samples": body.samples or [""],
        }
        for param, own in texts.items():
            if max(map(len, own)) > CHARACTERS_PER_TOKEN * longest:
                message = f"A text may have {CHARACTERS_PER_TOKEN * longest:,} characters."
                raise ApiError(400, message, "context_length_exceeded", param)
        name = name if name in offered else offered[kinds.index(name)]
        if self._checker.scorers[name].needs_samples and not body.samples and not body.is_asking:
            message = "Send 'samples' to check the answer against, or a 'prompt' to draw them from."
            raise ApiError(400, message, "missing_required_parameter", "samples")
        return name

    def to_write(self, body: SelfcheckRequest, scorer: str) -> range:
        """The numbers of the texts to generate: 0 is the answer, and the samples follow."""
        count = body.num_samples or min(DEFAULT_SAMPLES, self._settings.max_samples)
        lacks_samples = not body.samples and self._checker.scorers[scorer].needs_samples
        return range(int(body.has_answer), 1 + count * lacks_samples)

    def score(
        self, body: SelfcheckRequest, scorer: str, written: Sequence[Generation]
    ) -> dict[str, Any]:
        if any(one.is_withheld for one in written):
            # Equal refusals would agree with one another, and read as a well-supported answer.
            message = "The method refused the answer or a sample: nothing to compare."
            raise ApiError(422, message, "content_filter")
        texts = [one.text for one in written]
        response = body.response or " ".join(body.sentences or ()) or texts.pop(0)
        sentences = tuple(body.sentences or split_sentences(response))
        if len(sentences) > MOST_SENTENCES:
            message = f"The answer has {len(sentences):,} sentences, and may have {MOST_SENTENCES}."
            raise ApiError(400, message, "invalid_value", "response")
        seed = derive_seed(secrets.token_hex() if body.seed is None else body.seed)
        passage = Passage(response, sentences, tuple(body.samples or texts), body.question, seed)
        if not sentences or (texts and not "".join(texts).strip()):
            message = "The model wrote an empty answer, or only empty samples: nothing to compare."
            raise ApiError(422, message, "empty_generation")
        self._check_work(passage)
        (scores,) = self._scorers[scorer]([passage])
        kind = self._checker.scorers[scorer].name
        error = NO_VERDICT if lacks_verdict(scores.counts, len(sentences)) else scores.error
        is_own = isinstance(self._checker.scorers[scorer], SentenceScorer)
        if error and (is_own or kind == "prompt"):
            # Not for the caller: the error of a judge or of the operator's code may name a server.
            logger.error("The judge of a selfcheck failed: %s", error)
            message = "The judge could not score this answer. The server's log says why."
            raise ApiError(502, message, "judge_failed")
        if error:
            raise ApiError(422, error, "not_scored")
        warnings = [
            f"{count:,} {SCORER_COUNTS[name]}."
            for name, count in scores.counts.items()
            if name not in ("replies", "questions")
        ]
        if cut := sum(one.finish_reason == "length" for one in written):
            warnings.append(f"{cut:,} of the generated texts reached max_tokens.")
        threshold = self._checker.thresholds.get(scorer)
        if threshold and not threshold.holds_for(len(passage.samples)):
            warnings.append(f"Nothing is flagged: the threshold needs {threshold.samples} samples.")
            threshold = None
        return {
            "scorer": kind,
            "score": scores.passage,
            "threshold": threshold and threshold.value,
            "response": response,
            "sentences": [
                {_RENAMED.get(key, key): value for key, value in one.items()}
                for one in judge_sentences(passage, scores, threshold)
            ],
            "samples": list(passage.samples),
            "warnings": warnings,
        }

    def _check_work(self, passage: Passage) -> None:
        """The other limits multiply: within them, one request could keep a scorer for hours."""
        answer = max(passage.response.encode(), "".join(passage.sentences).encode(), key=len)
        size = len(answer) + sum(len(sample.encode()) for sample in passage.samples)
        times = max(len(passage.sentences), len(passage.samples))
        if size * times > (most := self._settings.max_scored_bytes):
            message = (
                f"The scorer would read {size:,} bytes up to {times} times, and may read {most:,} "
                "in all. Use fewer or shorter sentences and samples."
            )
            raise ApiError(400, message, "context_length_exceeded", "samples")


def numbered_exchange(body: SelfcheckRequest, chat: Exchange, number: int) -> Exchange:
    """It keeps the prompt, the limits and the takedown method that a chat would have."""

    def numbered(request: GenerateRequest) -> GenerateRequest:
        tokens = min(body.max_tokens or DEFAULT_TOKENS, request.decoding.max_new_tokens)
        temperature = body.temperature if number else 0.0
        decoding = replace(request.decoding, max_new_tokens=tokens, temperature=temperature)
        return replace(request, decoding=decoding, seed=derive_seed(request.seed, number))

    return replace(
        chat, request=numbered(chat.request), build=lambda applied: numbered(chat.build(applied))
    )


async def write_all(replies: Sequence[Reply], at_once: int) -> list[Generation]:
    """If one fails, or the caller leaves, the others stop."""
    room = asyncio.Semaphore(at_once)

    async def write(reply: Reply) -> Generation:
        async with room:
            reply.start()
            with closing(reply):
                await reply.finished()
        assert reply.result
        return reply.result

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(write(reply)) for reply in replies]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
