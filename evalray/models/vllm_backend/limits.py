"""Which distributions vLLM can score exactly. It reports only the likeliest tokens, raw."""

_MOST_TOP_K = 256
# Further tokens that are asked for, to see those that tie with the k-th.
_TIES = 18


def cannot_score(temperature: float, top_k: int) -> str | None:
    if top_k > _MOST_TOP_K or (temperature != 1 and not top_k):
        return (
            "vLLM gives only the likeliest tokens' probabilities, so --temperature needs --top-k, "
            f"which can be {_MOST_TOP_K} at most. Use --backend torch."
        )
    return None


def logprobs_needed(top_k: int) -> int:
    """The engine's `max_logprobs`, 20 by default, must allow as many."""
    return top_k + _TIES if top_k else 1
