"""The error for using packed weights or a quantized cache as an array, outside `dynamic`."""

from typing import Any, NoReturn


class NoArray:
    def _advice(self) -> str:
        return (
            f"{type(self).__name__} is no array. Pass it as an argument to jaxquant.dynamic(fn), "
            "where fn sees floats, or decode it with jaxquant.dequantize_weights."
        )

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(self._advice())

    __getitem__ = __matmul__ = __rmatmul__ = _refuse
    __iter__ = None  # Otherwise `__getitem__` would make it iterable.

    @property
    def at(self) -> NoReturn:
        raise AttributeError(self._advice())

    T = astype = dequantize = at
