"""The one logits processor, through which evalray chooses the tokens of rows with a ticket."""

import math
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from evalray.models.sampling import Pick
from evalray.models.vllm_backend.sampler import Place, Sampler, Verdict, claim_memory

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
        # A row without a pick gets a placeholder, which the engine never reads.
        picks = [self.verdicts.get(place.job) for place in places]
        tokens = [pick.token if isinstance(pick, Pick) else 0 for pick in picks]
        # One upload, for which the host does not wait.
        rows, forced = async_tensor_h2d(
            [[place.at for place in places], tokens], logits.device, torch.long
        )
        return logits.index_fill_(0, rows, -math.inf).index_put_(
            (rows, forced), logits.new_zeros(())
        )
