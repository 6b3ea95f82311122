"""The order in which one dataset's samples are read: new each epoch, and cheap to fetch.

Samples are stored in blocks of neighbours, one request each. An epoch shuffles the blocks and reads
LANES of them side by side, a sample from each in turn. So a batch draws on many places, and a rank
keeps returning to the same few blocks. The last, partial round of blocks is shuffled sample by sample.
"""

from functools import lru_cache

import numpy as np
import xxhash

BLOCK_TOKENS = 2**15
MAX_BLOCK_SAMPLES = 256
LANES = 512
CHUNK = 2048  # positions worked out at once


def block_samples(seq_len: int) -> int:
    return min(MAX_BLOCK_SAMPLES, max(1, BLOCK_TOKENS // seq_len))


def derive_key(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(" ".join(map(str, parts)).encode())


def scramble(values: np.ndarray, key: int) -> np.ndarray:
    """SplitMix64. Unlike NumPy's generators, it gives random access and no release can change it."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> 31)


def permute(values: np.ndarray, size: int, key: int) -> np.ndarray:
    """Where a seeded permutation of range(size) sends the values, without building it."""
    # A Feistel network permutes a power of four; values that land outside go round again.
    half = max(2, -(-(size - 1).bit_length() // 2))
    mask = np.uint64(2**half - 1)
    round_keys = [derive_key(key, number) for number in range(6)]
    result = values.astype(np.uint64)
    left: np.ndarray
    right: np.ndarray
    outside = np.arange(len(values))
    while len(outside):
        left, right = result[outside] >> half, result[outside] & mask
        for round_key in round_keys:
            left, right = right, left ^ (scramble(right, round_key) & mask)
        result[outside] = (left << half) | right
        outside = outside[result[outside] >= size]
    return result.astype(np.int64)


def sample_at(cursor: int, samples: int, per_block: int, key: int) -> int:
    """Which of a dataset's `samples` is read after `cursor` others."""
    epoch, position = divmod(cursor, samples)
    chunk, offset = divmod(position, CHUNK)
    return int(_chunk(samples, per_block, key, epoch, chunk)[offset])


@lru_cache(maxsize=256)
def _chunk(samples: int, per_block: int, key: int, epoch: int, chunk: int) -> np.ndarray:
    positions = np.arange(chunk * CHUNK, min(samples, (chunk + 1) * CHUNK))
    rounds, within = np.divmod(positions, LANES * per_block)
    turns, lanes = np.divmod(within, LANES)
    slots = rounds * LANES + lanes
    offsets = (turns + scramble(slots, derive_key(key, epoch, "turn")).astype(np.uint32)) % per_block

    last_round = samples - samples % (LANES * per_block)
    late = positions >= last_round
    shuffled = permute(positions[late] - last_round, samples - last_round, derive_key(key, epoch, "late"))
    slots[late], offsets[late] = np.divmod(last_round + shuffled, per_block)

    whole_blocks = samples // per_block
    whole = slots < whole_blocks  # a short last block keeps its slot
    slots[whole] = permute(slots[whole], whole_blocks, derive_key(key, epoch, "block"))
    return slots * per_block + offsets
