"""From raw logits to the next tokens, through the takedown method. One code for every engine.

Choices with the same method and sampling form a group. A group's work is a generator, which yields
each tensor that it needs on the host, so that all groups wait for the device together.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from evalray.errors import describe
from evalray.hashing import derive_seed
from evalray.methods import DecodingRow, Method, is_built_in, parts_of
from evalray.methods.base import DraftAware, positions
from evalray.methods.device import download, upload
from evalray.methods.memfree import MemFree
from evalray.methods.top_k import TopKNoise
from evalray.models.contract import Decoding
from evalray.models.drawing import FLAT, NOT_FINITE, draw, not_finite

NOT_A_NUMBER = "the model's logits are not finite numbers; try --dtype float32 or bfloat16"

# How often a step may wait for the device under the built-in methods.
_MOST_WAITS = 5
# So many logits stay in a CPU's cache between the passes over them.
_CPU_BLOCK = 2**20
# Like the codes of `draw`, these stand in a token's place.
_BROKEN, _ALL_REFUSED = -3, -4
_ERRORS = {
    _BROKEN: FloatingPointError(NOT_A_NUMBER),
    NOT_FINITE: ValueError("the method banned every token, or made a logit NaN or infinite"),
    _ALL_REFUSED: ValueError("the method refused every token"),
}

T = TypeVar("T")
_Work = Generator[Tensor, Tensor, T]


@dataclass(slots=True)
class Choice:
    """Tokens to choose, from row `at` of the logits and, with a second stream, `second_at`.

    The rows after each of those hold the logits after one, two and more tokens of the draft.
    """

    row: DecodingRow
    method: Method
    decoding: Decoding
    at: int
    second_at: int | None = None
    draft: Sequence[int] = ()


class Pick(NamedTuple):
    token: int
    logprob: float | None = None
    top: dict[int, float] | None = None
    # The method put this token in another's place, or applied noise or a second stream.
    is_changed: bool = False


_Picks = list[Pick | str]
# To look one up is quicker than to make it.
_bare_pick = cache(Pick)


@dataclass(frozen=True)
class Chooser:
    # Checkpoints pad their vocabulary with ids that the tokenizer lacks.
    vocabulary_size: int
    end_ids: Collection[int]

    def choose(self, logits: Tensor, choices: Sequence[Choice]) -> list[list[Pick | str]]:
        """For each choice, the tokens that follow its draft and then the first that does not.

        A list holds at least one item. It ends early with an end token, at the token limit, with
        the reason why there is no token, or at once unless `takes_drafts`. The logits and the rows'
        tokens are left as they are.
        """
        choices = [self._within_reach(choice) if choice.draft else choice for choice in choices]
        curious = [at for at, choice in enumerate(choices) if choice.decoding.logprobs is not None]
        waits, groups = _MOST_WAITS - bool(curious), list(_groups(logits, choices))
        known = logits[:, : self.vocabulary_size]
        work = [self._choose(known, [choices[at] for at in group], waits) for group in groups]
        picks: list[_Picks] = [[]] * len(choices)
        for group, results in zip(groups, _run_together(work), strict=True):
            for at, own in zip(group, results, strict=True):
                picks[at] = own
        _add_logprobs(logits, [(choices[at], picks[at]) for at in curious])
        return picks

    def _within_reach(self, choice: Choice) -> Choice:
        """Without the drafted tokens after which the output would have ended."""
        decoding, draft = choice.decoding, choice.draft
        if not takes_drafts(choice.method, decoding):
            return replace(choice, draft=())
        room = max(decoding.max_new_tokens - len(choice.row.generated) - 1, 0)
        room = min([room, *(draft.index(end) for end in self.end_ids if end in draft)])
        return choice if len(draft) <= room else replace(choice, draft=draft[:room])

    def _choose(self, logits: Tensor, choices: list[Choice], waits: int) -> _Work[list[_Picks]]:
        if not _has_own_hooks(choices[0].method) or not any(choice.draft for choice in choices):
            return (yield from self._choose_or_blame(logits, choices, waits))
        # A user's hooks are shown a position only once the output has reached it.
        picks: list[_Picks] = [[] for _ in choices]
        going = list(zip(choices, picks, strict=True))
        while going:
            now, going = going, []
            single = [replace(choice, draft=()) for choice, _ in now]
            results = yield from self._choose_or_blame(logits, single, waits)
            for (choice, own), [pick] in zip(now, results, strict=True):
                own.append(pick)
                if choice.draft and isinstance(pick, Pick) and pick.token == choice.draft[0]:
                    going.append((_one_further(choice), own))
        return picks

    def _choose_or_blame(
        self, logits: Tensor, choices: list[Choice], waits: int
    ) -> _Work[list[_Picks]]:
        try:
            return (yield from _Group(choices).choose(logits, self.end_ids, waits))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if len(choices) == 1 and not choices[0].draft:
                return [[describe(error)]]
        if len(choices) == 1:
            # The fault may lie at a position that the output does not reach.
            choices = [replace(choices[0], draft=())]
        picks: list[_Picks] = []
        for choice in choices:
            picks += yield from self._choose_or_blame(logits, [choice], waits)
        return picks


class _Group:
    """Choices that are decoded alike. Each has a place for every position along its draft."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self._choices = choices
        self._method, self._decoding = choices[0].method, choices[0].decoding
        self._is_own = _has_own_hooks(self._method)
        self._rows = [choice.row for choice in choices]
        self._drafts = [choice.draft for choice in choices]
        self._firsts = [0, *accumulate(len(draft) + 1 for draft in self._drafts)]
        is_sampled = self._decoding.temperature > 0
        self._seeds, self._steps = positions(self._rows, self._drafts) if is_sampled else ([], [])
        self._is_steered = choices[0].second_at is not None or any(
            type(part) is TopKNoise and part.std > 0 for part in parts_of(self._method)
        )
        # The places at which the method has changed the token.
        self._changed: set[int] = set()

    def choose(self, logits: Tensor, end_ids: Collection[int], waits: int) -> _Work[list[_Picks]]:
        scores, is_broken, unadjusted = yield from self._scores(logits, end_ids)
        drawn = draw(scores, self._decoding, self._seeds, self._steps, sorting=False)
        drawn.masked_fill_(is_broken, _BROKEN)
        places, others = ([], None) if unadjusted is None else self._draw_plain(unadjusted, scores)
        tokens = (
            yield from _fetch(drawn if others is None else torch.cat([drawn, others]))
        ).tolist()
        tokens, plain = tokens[: len(drawn)], dict(zip(places, tokens[len(drawn) :], strict=True))
        yield from self._settle(scores, tokens, waits - 1)
        self._changed.update(place for place, token in plain.items() if tokens[place] != token)
        if len(tokens) == len(self._rows) and min(tokens) >= 0 and not self._changed:
            return [[_bare_pick(token, None, None, self._is_steered)] for token in tokens]
        runs = self._runs(tokens, range(len(self._rows)))
        return [
            [self._pick(token, place) for place, token in enumerate(run, first)]
            for run, first in zip(runs, self._firsts, strict=False)
        ]

    def _pick(self, token: int, place: int) -> Pick | str:
        if token < 0:
            return describe(_ERRORS[token])
        return _bare_pick(token, None, None, self._is_steered or place in self._changed)

    def _draw_plain(self, unadjusted: Tensor, scores: Tensor) -> tuple[list[int], Tensor | None]:
        """Where `adjust` may have acted, and what the same luck draws there without it."""
        places = [*range(len(scores))]
        # On a GPU, to see which rows differ would take a wait.
        if scores.is_cpu and not (places := _differing(unadjusted, scores)):
            return [], None
        seeds, steps = self._luck(places)
        return places, draw(_take(unadjusted, places, False), self._decoding, seeds, steps, True)

    def _luck(self, places: list[int]) -> Iterator[list[int]]:
        """The seeds of those places, and their steps."""
        return ([own[place] for place in places if own] for own in (self._seeds, self._steps))

    def _scores(
        self, logits: Tensor, end_ids: Collection[int]
    ) -> _Work[tuple[Tensor, Tensor, Tensor | None]]:
        """What to draw from at each place, and whether the model's logits there are broken.

        Then the scores before `adjust`, if only they can show whether it has changed a token.
        """
        method, choices = self._method, self._choices
        will_change = self._decoding.ignore_end or method.needs_logits
        lines = self._along([choice.at for choice in choices])
        scores = _take(logits, lines, will_change)
        shape, is_broken, second = scores.shape, not_finite(scores.amax(1)), None
        if seconds := [choice.second_at for choice in choices if choice.second_at is not None]:
            second = _take(logits, self._along(seconds), self._is_own)
            is_broken |= not_finite(second.amax(1))
        if self._is_own and (yield from _fetch(is_broken)).any():
            raise FloatingPointError(NOT_A_NUMBER)
        if second is not None:
            scores = method.mix(scores, second)
        for end in end_ids if self._decoding.ignore_end else ():
            scores[:, end : end + 1].fill_(-math.inf)
        unadjusted = None
        if not self._is_steered and any(map(_may_adjust, parts_of(method))):
            is_masked = self._decoding.ignore_end
            unadjusted = scores.clone() if is_masked else _take(logits, lines, False)
        if self._is_own:
            scores = method.adjust(scores, self._rows)
        elif isinstance(method, DraftAware):
            scores = method.adjust_along(scores, self._rows, self._drafts)
        if not isinstance(scores, Tensor) or scores.shape != shape:
            raise TypeError("the method must return logits of the shape that it was given")
        return scores.to(is_broken.device), is_broken, unadjusted

    def _settle(self, scores: Tensor, tokens: list[int], waits: int) -> _Work[None]:
        """Draw again, for all rows together, wherever a draw did not give a usable token."""
        # Which row of the scores each place has.
        lines: Sequence[int] | dict[int, int] = range(len(tokens))
        stuck = self._stuck(tokens, range(len(self._rows)))
        while stuck:
            if waits == 1 and not scores.is_cpu:
                # A row may be refused any number of times, so the last few finish on the host.
                left = [one for at in stuck for one in range(stuck[at], self._firsts[at + 1])]
                scores = yield scores.index_select(0, upload(left, scores))
                lines = {place: line for line, place in enumerate(left)}
            places = list(stuck.values())
            again = self._draw_again(scores, [lines[place] for place in places], places, tokens)
            for place, token in zip(places, (yield from _fetch(again)).tolist(), strict=True):
                tokens[place] = _ALL_REFUSED if token == NOT_FINITE else token
            stuck, waits = self._stuck(tokens, list(stuck)), waits - 1

    def _draw_again(
        self, scores: Tensor, lines: list[int], places: list[int], tokens: list[int]
    ) -> Tensor:
        refused = [(line, tokens[place]) for line, place in zip(lines, places, strict=True)]
        if bans := [ban for ban in refused if ban[1] != FLAT]:
            scores.index_put_(upload(bans, scores).unbind(1), scores.new_full((), -math.inf))
        seeds, steps = self._luck(places)
        # On a GPU, to sort a few rows costs less than to wait and see which of them need it.
        sorting = len(bans) < len(places) or not scores.is_cpu
        return draw(_take(scores, lines, False), self._decoding, seeds, steps, sorting)

    def _stuck(self, tokens: list[int], indices: Sequence[int]) -> dict[int, int]:
        """For those of the choices that must draw again, the place at which they must."""
        if not (self._is_own or isinstance(self._method, DraftAware) or FLAT in tokens):
            return {}
        runs = self._runs(tokens, indices)
        drawn = [run if run[-1] >= 0 else run[:-1] for run in runs]
        counts = self._count_allowed([self._rows[at] for at in indices], drawn)
        stuck = {}
        for at, run, count in zip(indices, runs, counts, strict=True):
            if count < len(run) and (run[count] >= 0 or run[count] == FLAT):
                stuck[at] = place = self._firsts[at] + count
                if run[count] != FLAT:
                    self._changed.add(place)
                if self._seeds and run[count] != FLAT:
                    # With the luck that chose the refused token, its neighbours would be favoured.
                    self._seeds[place] = derive_seed(self._rows[at].seed, run[count])
        return stuck

    def _count_allowed(self, rows: list[DecodingRow], runs: list[list[int]]) -> list[int]:
        method = self._method
        if not self._is_own:
            if isinstance(method, DraftAware):
                return method.count_allowed(rows, runs)
            return [*map(len, runs)]
        asked = [row for row, run in zip(rows, runs, strict=True) if run]
        verdicts = [*method.allows_each(asked, [run[0] for run in runs if run])] if asked else []
        if len(verdicts) != len(asked):
            raise TypeError("allows_each must return one verdict for each row")
        remaining = iter(verdicts)
        return [int(bool(run and next(remaining))) for run in runs]

    def _runs(self, tokens: list[int], indices: Sequence[int]) -> list[list[int]]:
        """Each choice's tokens for as long as they equal its draft, and one more."""
        if len(tokens) == len(self._rows):
            return [[tokens[at]] for at in indices]
        runs = []
        for at in indices:
            first = last = self._firsts[at]
            for token in self._drafts[at]:
                if token != tokens[last]:
                    break
                last += 1
            runs.append(tokens[first : last + 1])
        return runs

    def _along(self, starts: list[int]) -> list[int]:
        """Each place's row of the logits, given that of each choice's first place."""
        if len(starts) == self._firsts[-1]:
            return starts
        spans = zip(starts, self._drafts, strict=True)
        return [line for start, draft in spans for line in range(start, start + len(draft) + 1)]


def takes_drafts(method: Method, decoding: Decoding) -> bool:
    """A user's hook sees nothing past a stop string, and only the job can tell where that is."""
    return not (decoding.stop and _has_own_hooks(method))


def _has_own_hooks(method: Method) -> bool:
    return not is_built_in(method) and method.needs_logits


def _may_adjust(method: Method) -> bool:
    if type(method) is MemFree:
        return method.unit == "token"
    return method.needs_logits and type(method).adjust is not Method.adjust


def _differing(first: Tensor, second: Tensor) -> list[int]:
    """NumPy compares several times as fast as torch does on a CPU."""
    return [*np.flatnonzero((first.numpy() != second.float().numpy()).any(1)).tolist()]


def _one_further(choice: Choice) -> Choice:
    """The choice after its first drafted token. Another thread may be reading the row itself."""
    return replace(
        choice,
        row=replace(choice.row, generated=[*choice.row.generated, choice.draft[0]]),
        at=choice.at + 1,
        second_at=None if choice.second_at is None else choice.second_at + 1,
        draft=choice.draft[1:],
    )


def _groups(logits: Tensor, choices: Sequence[Choice]) -> Iterator[list[int]]:
    """The indices of choices that can be decoded together."""
    alike: dict[object, list[int]] = defaultdict(list)
    for at, choice in enumerate(choices):
        # Each request without a method has a base object of its own.
        method, own = type(choice.method) is Method or id(choice.method), choice.decoding
        is_single = choice.second_at is None
        alike[method, is_single, own.temperature, own.top_k, own.top_p, own.ignore_end].append(at)
    if not logits.is_cpu or logits.numel() <= _CPU_BLOCK:
        yield from alike.values()
        return
    for group in alike.values():
        places = sum(len(choices[at].draft) + 1 for at in group)
        size = max(1, len(group) * _CPU_BLOCK // (places * logits.shape[1]))
        yield from (group[first : first + size] for first in range(0, len(group), size))


def _run_together(work: Sequence[_Work[T]]) -> list[T]:
    """Run the generators in step, with one download for all that they yield at a time."""
    results: dict[_Work[T], T] = {}
    replies: dict[_Work[T], Tensor | None] = dict.fromkeys(work)
    while replies:
        wanted = {}
        for one, reply in replies.items():
            try:
                wanted[one] = next(one) if reply is None else one.send(reply)
            except StopIteration as end:
                results[one] = end.value
        replies = dict(zip(wanted, download([*wanted.values()]), strict=True))
    return [results[one] for one in work]


def _fetch(tensor: Tensor) -> _Work[Tensor]:
    return tensor if tensor.is_cpu else (yield tensor)


def _take(logits: Tensor, lines: list[int], copy: bool) -> Tensor:
    """Those rows in float32. Without `copy` they may be the logits' own memory."""
    first, end = lines[0], lines[0] + len(lines)
    if lines == [*range(first, end)]:
        return logits[first:end].to(torch.float32, copy=copy)
    return logits.index_select(0, upload(lines, logits)).float()


def _add_logprobs(logits: Tensor, results: Sequence[tuple[Choice, _Picks]]) -> None:
    """Give each pick its raw log-probability, and as many of the likeliest as are asked for."""
    wanted = [
        (choice, picks, offset, pick)
        for choice, picks in results
        for offset, pick in enumerate(picks)
        if isinstance(pick, Pick)
    ]
    if not wanted:
        return
    lines = [choice.at + offset for choice, _, offset, _ in wanted]
    logprobs = _take(logits, lines, False).log_softmax(1)
    own = logprobs.gather(1, upload([one[3].token for one in wanted], logits)[:, None])[:, 0]
    most = max(choice.decoding.logprobs or 0 for choice, _ in results)
    top = logprobs.topk(min(most, logprobs.shape[1]))
    # The last copy is the one that waits, and an empty one would not.
    ids, values, found = (tensor.tolist() for tensor in download([top.indices, top.values, own]))
    tops = map(zip, ids, values)
    for (choice, picks, offset, pick), logprob, pairs in zip(wanted, found, tops, strict=True):
        likeliest = dict(islice(pairs, choice.decoding.logprobs))
        picks[offset] = pick._replace(logprob=logprob, top=likeliest)
