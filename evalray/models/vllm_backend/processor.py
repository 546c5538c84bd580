"""The one logits processor, through which evalray chooses the tokens of rows with a ticket."""

from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from evalray.models.vllm_backend.sampler import Place, Sampler, Verdict, claim_memory, force

# The key in a request's `extra_args` that holds (job, stream).
TICKET = "evalray"

_by_engine: "WeakValueDictionary[str, Processor]" = WeakValueDictionary()


class Processor(LogitsProcessor):  # type: ignore[misc]
    """Leaves vLLM's greedy sampler one token in each of our rows."""

    sampler: Sampler

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self.tickets: list[tuple[int, int] | None] = [None] * req_states.max_num_reqs
        self.verdicts: dict[int, Verdict] = {}
        _by_engine[vllm_config.instance_id] = self

    @staticmethod
    def of(vllm_config: Any) -> "Processor":
        return _by_engine[vllm_config.instance_id]

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        # Bypassing rows, scoring requests and vLLM's own warm-up have no ticket.
        self.tickets[req_idx] = (sampling_params.extra_args or {}).get(TICKET)
        return self.tickets[req_idx] is not None

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        if not hasattr(self, "sampler"):
            # vLLM is warming up. It keeps as much memory free as it sees used at the peak.
            claim_memory(logits)
            return logits
        lengths = ctx.seq_lens_upper_bound_np.tolist()
        places = [
            Place(ticket[0], ticket[1], lengths[at], at)
            for at, slot in enumerate(ctx.idx_mapping_np.tolist())
            if (ticket := self.tickets[slot])
        ]
        if not places:
            return logits
        self.verdicts = self.sampler.pick(logits, places)
        return force(logits, places, self.verdicts)
