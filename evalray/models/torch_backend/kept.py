"""Finished streams that wait for their conversation's next turn, which may never come."""

from bisect import bisect_left, insort
from collections.abc import Sequence

from evalray.models.torch_backend.runner import Stream
from evalray.models.torch_backend.shared_prefixes import Ids, common_length

# A conversation is taken to have ended once so many other prompts have started.
_PATIENCE = 2048


class KeptStreams:
    def __init__(self) -> None:
        # The tokens that each holds, oldest first.
        self.ids: dict[Stream, Ids] = {}
        self._in_order: list[Stream] = []
        self._started, self._since = 0, dict[Stream, int]()
        self._awaited: set[Stream] = set()

    def add(self, stream: Stream, ids: Ids) -> None:
        self.ids[stream], self._since[stream] = ids, self._started
        insort(self._in_order, stream, key=self.ids.__getitem__)

    def remove(self, stream: Stream) -> None:
        self._in_order.remove(stream)
        self._awaited.discard(stream)
        del self.ids[stream], self._since[stream]

    def least_needed_first(self) -> list[Stream]:
        """By age alone, each would give way just before its turn when memory is short."""
        return sorted(self.ids, key=self._awaited.__contains__)

    def overdue(self) -> list[Stream]:
        return [one for one, since in self._since.items() if self._started - since > _PATIENCE]

    def expect(self, prompt: Ids) -> int:
        stream, length = self._continued_by(prompt)
        if stream:
            self._awaited.add(stream)
        return length

    def hand_over(self, prompts: Sequence[Ids]) -> dict[int, tuple[Stream, int]]:
        """By a prompt's index, the stream that it takes over, and how many tokens they share."""
        self._started += len(prompts)
        taken, lengths = {}, [self._continued_by(prompt)[1] for prompt in prompts]
        for index in sorted(range(len(prompts)), key=lambda index: -lengths[index]):
            stream, length = self._continued_by(prompts[index])
            if stream:
                self.remove(stream)
                taken[index] = stream, length
        return taken

    def _continued_by(self, prompt: Ids) -> tuple[Stream | None, int]:
        """In sorted order the closest is a neighbour. The last token is read, for its logits."""
        place = bisect_left(self._in_order, prompt, key=self.ids.__getitem__)
        best: tuple[Stream | None, int] = None, 0
        for stream in self._in_order[max(0, place - 1) : place + 1]:
            length = common_length(prompt[:-1], self.ids[stream])
            # A prompt that shares only an instruction must not take another conversation's place.
            if length > best[1] and 2 * length > len(self.ids[stream]):
                best = stream, length
        return best
