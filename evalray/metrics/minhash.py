"""MinHash (Broder, 1997) over character 3-grams, equal to datasketch's legacy scheme.

SHA-1 is written out so that many 3-grams go through each round together, in vector registers.
That is several times quicker than calling hashlib for each, and needs no cache.
"""

import numpy as np
from numpy.typing import NDArray

from evalray._util.jit import helper, kernel

GRAM = 3
_SLOTS = 128
_PRIME = np.uint64(2**61 - 1)
_EMPTY = np.uint32(2**32 - 1)
_LANES = 128

Bytes = NDArray[np.uint8]
Hashes = NDArray[np.uint32]


def _permutations() -> NDArray[np.uint64]:
    random = np.random.RandomState(1)
    pairs = [
        [random.randint(low, int(_PRIME), dtype=np.uint64) for low in (1, 0)] for _ in range(_SLOTS)
    ]
    return np.array(pairs, np.uint64)


_PERMUTATIONS = _permutations()


def minhash(output: str, truth: str) -> float:
    """The share of equal slots in the two signatures."""
    first, second = (
        _signature(np.frombuffer(text.encode("utf-8", "surrogatepass"), np.uint8), _PERMUTATIONS)
        for text in (output, truth)
    )
    return int(np.count_nonzero(first == second)) / _SLOTS


@helper
def _rotate(word: np.uint32, bits: int) -> np.uint32:
    return np.uint32(word << bits | word >> (32 - bits))


@kernel
def _sha1(blocks: Hashes) -> Hashes:
    """The first four digest bytes, little-endian, of each padded block in a [16, _LANES] array."""
    # Both tables are made here, so the compiler knows their shapes and can use vectors.
    message = np.empty((80, _LANES), np.uint32)
    # SHA-1's five registers are the five latest rows, the oldest three still to be rotated.
    state = np.empty((85, _LANES), np.uint32)
    for step in range(16):
        for lane in range(_LANES):
            message[step, lane] = blocks[step, lane]
    for step in range(16, 80):
        for lane in range(_LANES):
            recent = message[step - 3, lane] ^ message[step - 8, lane]
            older = message[step - 14, lane] ^ message[step - 16, lane]
            message[step, lane] = _rotate(np.uint32(recent ^ older), 1)
    for row, initial in enumerate((0x0F4B87C3, 0x40C951D8, 0x62EB73FA, 0xEFCDAB89, 0x67452301)):
        for lane in range(_LANES):
            state[row, lane] = initial
    for step in range(80):
        constant = (0x5A827999, 0x6ED9EBA1, 0x8F1BBCDC, 0xCA62C1D6)[step // 20]
        for lane in range(_LANES):
            a, b = state[step + 4, lane], state[step + 3, lane]
            c, d = _rotate(state[step + 2, lane], 30), _rotate(state[step + 1, lane], 30)
            e = _rotate(state[step, lane], 30)
            if step < 20:
                mixed = d ^ (b & (c ^ d))
            elif 40 <= step < 60:
                mixed = (b & c) | (d & (b | c))
            else:
                mixed = b ^ c ^ d
            state[step + 5, lane] = _rotate(a, 5) + mixed + e + constant + message[step, lane]
    hashes = np.empty(_LANES, np.uint32)
    for lane in range(_LANES):
        digest = np.uint32(state[84, lane] + 0x67452301)
        hashes[lane] = _rotate(digest, 8) & 0x00FF00FF | _rotate(digest, 24) & 0xFF00FF00
    return hashes


@kernel
def _gram_hashes(text: Bytes) -> Hashes:
    starts = np.empty(len(text) + 1, np.int64)
    characters = 0
    for offset in range(len(text)):
        if text[offset] & 0xC0 != 0x80:
            starts[characters] = offset
            characters += 1
    starts[characters] = len(text)
    hashes = np.empty(max(0, characters - GRAM + 1), np.uint32)
    for first in range(0, len(hashes), _LANES):
        lanes = min(_LANES, len(hashes) - first)
        blocks = np.zeros((16, _LANES), np.uint32)
        for lane in range(lanes):
            start = starts[first + lane]
            size = starts[first + lane + GRAM] - start
            for index in range(size):
                blocks[index >> 2, lane] |= text[start + index] << (24 - 8 * (index & 3))
            blocks[size >> 2, lane] |= 0x80 << (24 - 8 * (size & 3))
            blocks[15, lane] = 8 * size
        for lane, digest in enumerate(_sha1(blocks)[:lanes]):
            hashes[first + lane] = digest
    return hashes


@kernel
def _signature(text: Bytes, permutations: NDArray[np.uint64]) -> Hashes:
    hashes = _gram_hashes(text)
    signature = np.empty(_SLOTS, np.uint32)
    for slot in range(_SLOTS):
        multiplier, offset = permutations[slot, 0], permutations[slot, 1]
        least = _EMPTY
        for index in range(len(hashes)):
            value = multiplier * hashes[index] + offset
            # The remainder by a Mersenne prime, without dividing.
            value = (value & _PRIME) + (value >> np.uint64(61))
            least = min(least, np.uint32(value - _PRIME if value >= _PRIME else value))
        signature[slot] = least
    return signature
