"""`python -m benchmarks.neon_cycles`: writes the page of estimates for the NEON inner loops."""

import re
from typing import NamedTuple

from benchmarks import neon_products
from benchmarks.neon_assembly import (
    COMPILERS,
    CORES,
    ROOT,
    cycles,
    functions,
    innermost_loops,
    version_of,
)

PAGE = ROOT / "docs/benchmarks/neon-estimates.md"


class Loop(NamedTuple):
    title: str
    source: str
    function: str  # a pattern for its demangled name
    elements: int = 16  # per iteration


def _elementwise(title: str, source: str, arguments: str) -> list[Loop]:
    return [
        Loop(f"{title}, per {granularity}", source, rf"{walk}<.*{arguments}(, 1)?>\(")
        for granularity, walk in (("tensor", "by_row"), ("channel", "by_lane"))
    ]


_HALF_EVEN, _DOUBLE, _SINGLE = (rf"<\(jq::Rounding\){index}[^>]*>" for index in (0, 3, 5))
LOOPS = [
    *_elementwise("quantize", "quantize", f"{_HALF_EVEN}, float, unsigned char"),
    *_elementwise("dequantize", "dequantize", "Dequantizer, signed char, float"),
    Loop("requantize, per tensor (table)", "look_up", r"::look_up\("),
    _elementwise("requantize", "requantize", f"{_HALF_EVEN}, signed char, unsigned char")[1],
    *_elementwise("output stage `double`", "output_stage", f"{_DOUBLE}, int, unsigned char"),
    *_elementwise("output stage `single`", "output_stage", f"{_SINGLE}, int, unsigned char"),
    *_elementwise("fake quantize", "fake_quantize", f"FakeQuantizer{_HALF_EVEN}, float, float"),
    *_elementwise("its gradient", "fake_quantize", f"Gradient{_HALF_EVEN}, float"),
    *_elementwise("extent", "extent", "Extent, float"),
]


def _instructions(loop: Loop) -> str:
    """The function's first innermost vector loop. The rare, general arithmetic comes after it."""
    (body,) = (
        text for name, text in functions(loop.source).items() if re.search(loop.function, name)
    )
    return next(text for text in innermost_loops(body) if re.search(r"\bv\d+\.", text))


def _markdown(table: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in table)


def main() -> None:
    table = [["Inner loop", *CORES], ["---"] + ["---:"] * len(CORES)]
    for loop in LOOPS:
        counts = (cycles(_instructions(loop), core) / loop.elements for core in CORES.values())
        table.append([loop.title, *(f"{count:.3g}" for count in counts)])
    compilers = " and ".join(f"{name} {version_of(name)}" for name in COMPILERS)
    text = (
        "# NEON: estimated speed\n\n"
        f"These are **estimates** by llvm-mca 19 for the code of {compilers}, with all data\n"
        "in the L1 cache. The NEON kernels have run only under qemu, never on an Arm processor.\n"
        "Written by `python -m benchmarks.neon_cycles`.\n\n"
        "## Share of the peak rate of multiplications\n\n"
        "Each cell gives GCC's figure and then clang's, for the main loop of the largest tile.\n"
        "Blocks have a second row for the tile that serves fewer rows of activations.\n"
        "The peak is the rate of that loop's multiplying instructions alone. Only the fused\n"
        "depthwise loops include the output stage, and the loops for blocks leave out the scaling\n"
        "of each block's sums. A spill is a load or a store of a vector on the stack. The fused\n"
        "depthwise loops reload weights and constants from there, so for them it is a store\n"
        "and its reload.\n\n"
        f"{_markdown(neon_products.table())}\n"
        "## Cycles per element\n\n"
        f"These are for GCC and 8-bit codes.\n\n{_markdown(table)}"
    )
    PAGE.write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
