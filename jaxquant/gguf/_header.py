"""Reads a file's header with the `gguf` package, and checks that the file holds what it claims."""

import functools
import itertools
import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxquant.gguf._metadata import as_text, from_field
from jaxquant.gguf._package import import_gguf

MAX_AXES = 4


class Tensor(NamedTuple):
    path: Path
    name: str
    type: Any  # gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    offset: int
    size: int  # in bytes

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Maps the bytes of a range of rows, for as long as the result lives."""
        size = self.size // math.prod(self.shape[:-1])
        shape = stop - start, size
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset + start * size, shape))


def read_header(path: Path) -> tuple[list[Tensor], dict[str, Any]]:
    """Returns where the tensors are, and the metadata."""
    with path.open("rb") as file:
        if (start := file.read(4)) != b"GGUF":
            raise ValueError(f"it is no GGUF file: it must start with b'GGUF', got {start!r}")
    try:
        with np.errstate(over="raise"):
            reader = _reader_class()(path)
    except NotImplementedError as error:
        raise ValueError(error) from None
    except (ValueError, LookupError, ArithmeticError, struct.error) as error:
        raise ValueError(
            f"it is cut short or damaged, or is newer than the gguf package ({error})"
        ) from None
    if reader.byte_order != "I":
        raise ValueError("it is big-endian; convert it with the gguf package's gguf-convert-endian")
    tensors = [
        Tensor(path, x.name, x.tensor_type, tuple(x.shape[::-1].tolist()), x.data_offset, x.n_bytes)
        for x in reader.tensors
    ]
    for first, second in itertools.pairwise(sorted(tensors, key=lambda x: (x.offset, x.size))):
        if first.offset + first.size > second.offset:
            raise ValueError(
                f"it is damaged: the tensors {first.name!r} and {second.name!r} overlap"
            )
    fields = (field for name, field in reader.fields.items() if not name.startswith("GGUF."))
    return tensors, {field.name: from_field(field) for field in fields}


@functools.cache
def _reader_class() -> Any:
    gguf = import_gguf()
    types = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        """A reader that stops at the end of the file, and reads a list of metadata at once.

        The package's own would loop for ever on a damaged count, and takes a kilobyte per token.
        """

        def _get(self, offset: int, dtype: Any, count: Any = 1, override_order: Any = None) -> Any:
            if (end := offset + np.dtype(dtype).itemsize * int(count)) > len(self.data):
                raise ValueError(f"its header claims {end} bytes, but it has {len(self.data)}")
            order = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
            return np.frombuffer(self.data, order, int(count), offset)

        def _get_tensor_info_field(self, offset: int) -> Any:
            field = super()._get_tensor_info_field(offset)
            if not field.name or len(field.parts[3]) > MAX_AXES:
                raise ValueError(f"a tensor has no name, or more than {MAX_AXES} axes")
            return field

        def _get_field_parts(self, offset: int, kind: int) -> Any:
            if kind != types.ARRAY:
                return super()._get_field_parts(offset, kind)
            item = types(self._get(offset, np.uint32)[0])
            count = self._get(offset + 4, np.uint64)[0]
            if item == types.ARRAY:
                raise NotImplementedError(
                    "its metadata has a nested list, which llama.cpp refuses too"
                )
            if item != types.STRING:
                numbers = self._get(offset + 12, self.gguf_scalar_to_np[item], count)
                return 12 + numbers.nbytes, [numbers], [0], [types.ARRAY, item]
            self._get(offset + 12, np.uint64, count)  # Each string has at least its length.
            data, end, strings = memoryview(self.data), offset + 12, []
            for _ in range(count):
                start, end = end + 8, end + 8 + struct.unpack_from("<Q", data, end)[0]
                if end > len(data):
                    raise ValueError(f"a string claims {end} bytes, but it has {len(data)}")
                strings.append(as_text(data[start:end]))
            return end - offset, [strings], [0], [types.ARRAY, item]

    return Reader
