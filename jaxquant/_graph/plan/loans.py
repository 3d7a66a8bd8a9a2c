"""Lends the constants of plans to native/plan/constants.h, so that no program's text holds them."""

import hashlib
from typing import Any

import numpy as np

from jaxquant._runtime import backend as backends


class Loan:
    """Lends an array to native plans, which name it by `digest`, for as long as this lives.

    It is pickled with the executable that needs it, and then lends the array in the new process.
    """

    def __init__(self, array: np.ndarray) -> None:
        self._array = np.require(array, requirements=("C_CONTIGUOUS", "ALIGNED"))
        self.shape, self.dtype = array.shape, array.dtype
        data = self._array.reshape(-1).view(np.uint8)
        self.digest = hashlib.sha256(data.data).hexdigest()
        assert backends.extension is not None
        self._handle = backends.extension.lend(self.digest, data)

    def __reduce__(self) -> Any:
        return Loan, (self._array,)
