"""The sums of neighbouring weights, which limit the products of some runtimes.

Without VNNI, x86 multiplies two unsigned bytes by two signed ones, and adds the products in 16 bits
that saturate. That is exact for all inputs only if the two weights sum to at most 128 in magnitude.
"""

from typing import Any

import numpy as np

MAX_PAIR_SUM = 128


def greatest_pair_sums(w: Any) -> np.ndarray:
    """Returns the largest magnitude of a sum of two neighbouring weights, per output channel."""
    matrix = np.asarray(w, np.float32).reshape(-1, np.shape(w)[-1])
    pairs = np.add.reduceat(matrix, np.arange(0, len(matrix), 2))
    return abs(pairs).max(0)
