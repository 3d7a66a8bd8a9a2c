"""A program that reads a .tflite file from its input, and prints the least arena that Micro needs.

Its argument is a size to start from. It runs apart from the caller, and imports nothing of
jaxquant, since Micro may abort the process, and writes its complaints to standard error.
"""

import importlib
import os
import sys

_STEP, _MOST = 16, 2**31


def main() -> None:
    runtime = importlib.import_module("tflite_micro.python.tflite_micro.runtime")
    model = sys.stdin.buffer.read()

    def suffices(size: int) -> bool:
        if (child := os.fork()) == 0:
            status = 1
            try:
                runtime.Interpreter.from_bytes(model, arena_size=size)
                status = 0
            finally:
                os._exit(status)
        return os.waitpid(child, 0)[1] == 0

    low, high = 0, int(sys.argv[1]) // _STEP * _STEP
    while not suffices(high):
        if (high := 4 * high) > _MOST:
            sys.exit(1)
    while high - low > _STEP:
        middle = (low + high) // (2 * _STEP) * _STEP
        low, high = (low, middle) if suffices(middle) else (middle, high)
    print(high)


if __name__ == "__main__":
    main()
