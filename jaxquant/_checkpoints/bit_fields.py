"""Splits bytes into numbers of a few bits, and joins those again."""

import numpy as np


def split_bits(data: np.ndarray, width: int, run: int = 1) -> np.ndarray:
    """Returns the numbers of `width` bits along the last axis of uint8.

    Each `run` bytes hold the next `run` numbers in their lowest bits, then the next, and so on.
    """
    runs = data.reshape(*data.shape[:-1], -1, run)
    fields = [runs >> shift & (1 << width) - 1 for shift in range(0, 8, width)]
    return np.stack(fields, -2).reshape(*data.shape[:-1], -1)


def join_bits(numbers: np.ndarray, width: int, run: int = 1) -> np.ndarray:
    """Undoes `split_bits`. It takes the lowest bits of each number."""
    lead = numbers.shape[:-1]
    fields = numbers.astype(np.uint8).reshape(*lead, -1, 8 // width, run) & (1 << width) - 1
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(fields << shifts, -2).reshape(*lead, -1)
