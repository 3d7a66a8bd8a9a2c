"""The main loops of the NEON kernels that multiply, as a share of each core's peak.

`python -m benchmarks.neon_products` fails if one of them spills a vector to the stack. The fused
depthwise kernels may load from there, since their weights do not fit in the registers.
"""

import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.neon_assembly import COMPILERS, CORES, cycles, functions, least_cycles

_MULTIPLICATIONS = {"neon": "smlal2?|smull2?|fmla", "dotprod": "sdot", "i8mm": "smmla"}
_SPILL = re.compile(r"^\t(?:ld|st)u?[rp]\t[qd]\d+,.*\[(?:sp|x29)\b", re.MULTILINE)
# The other cores lack these instructions.
_CORES_OF = {"i8mm": ["Neoverse V1"]}


class Kernel(NamedTuple):
    title: str
    isa: str
    source: str
    function: str  # a pattern for its demangled name, or for those of which it may be a part
    # Where a function has several loops, this gives the multiplications and vector stores of one.
    counts: tuple[int, int] | None = None

    def multiplications(self, assembly: str) -> list[str]:
        return re.findall(rf"^\t(?:{_MULTIPLICATIONS[self.isa]})\t.*\n", assembly, re.MULTILINE)


def _blocks(isa: str, rows: int, vectors: int) -> list[Kernel]:
    tile = f"{rows}, {vectors}"
    return [
        Kernel(
            f"blocks of {bits} bits, {rows} rows",
            isa,
            "blocks/multiply",
            rf"multiply_tile<\S*{codes}, {tile}>",
        )
        for bits, codes in ((8, 2), (4, 0))
    ]


def _products(isa: str) -> list[Kernel]:
    return [
        Kernel("fused product", isa, "fused/product", "multiply_(rows|tiles)"),
        Kernel("single product", isa, "product/multiply", "multiply"),
    ]


def _depthwise(isa: str) -> Kernel:
    return Kernel(
        "fused depthwise 3×3", isa, "fused/depthwise", "slide<3, 1, 2, .*HalfEven|convolve<3, 1>"
    )


KERNELS = [
    *_products("neon"),
    *_blocks("neon", 3, 2),
    _depthwise("neon"),
    Kernel("single depthwise", "neon", "product/depthwise", "convolve<signed|depthwise"),
    Kernel("attention, scores", "neon", "attention/many_rows", "score<3>"),
    Kernel("attention, values", "neon", "attention/many_rows", "add_values<3>"),
    Kernel("attention of few rows, scores", "neon", "attention/few_rows", "attend_few", (8, 0)),
    Kernel("attention of few rows, values", "neon", "attention/few_rows", "attend_few", (8, 1)),
    *_products("dotprod"),
    *_blocks("dotprod", 8, 2),
    *_blocks("dotprod", 4, 4),
    _depthwise("dotprod"),
    *_products("i8mm"),
    *_blocks("i8mm", 24, 1),
    *_blocks("i8mm", 12, 2),
]


def _loops(assembly: str) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of the text that each branch goes back over."""
    labels = {m[1]: m.start() for m in re.finditer(r"^(\.L\w+):", assembly, re.MULTILINE)}
    branches = r"^\t(b|b\.?[a-z]{2}|[ct]bn?z)\t(?:\S+, )*(\.L\w+)\n"
    for branch in re.finditer(branches, assembly, re.MULTILINE):
        start = labels[branch[2]]
        # A plain jump back over other labels returns from a rare path, and closes no loop.
        is_return = branch[1] == "b" and any(start < at < branch.start() for at in labels.values())
        if start < branch.start() and not is_return:
            yield start, branch.end()


def main_loop(kernel: Kernel, compiler: str) -> str:
    """Returns the loop with the most sums in registers, of the innermost ones that multiply."""
    found = []
    for name, text in functions(kernel.source, kernel.isa, compiler).items():
        if re.search(kernel.function, name):
            spans = [(a, b) for a, b in _loops(text) if kernel.multiplications(text[a:b])]
            found += [
                text[start:end]
                for start, end in spans
                if sum(start <= first and last <= end for first, last in spans) == 1
            ]

    def sums(loop: str) -> int:
        return len({line.split()[1] for line in kernel.multiplications(loop)})

    def counts(loop: str) -> tuple[int, int]:
        return len(kernel.multiplications(loop)), loop.count("\tstr\tq")

    if kernel.counts:
        return min((loop for loop in found if counts(loop) == kernel.counts), key=len)
    return max(found, key=lambda loop: (sums(loop), -len(loop)))


def share_of_peak(kernel: Kernel, loop: str, core: str) -> float:
    return least_cycles("".join(kernel.multiplications(loop)), core) / cycles(loop, core)


def spills(kernel: Kernel, loop: str) -> int:
    if kernel.source != "fused/depthwise":
        return len(_SPILL.findall(loop))
    loaded, stored = (
        set(re.findall(rf"^\t{kind}u?[rp]\tq\d+,.*(\[(?:sp|x29)\b.*)", loop, re.MULTILINE))
        for kind in ("ld", "st")
    )
    return len(loaded & stored)


def table() -> list[list[str]]:
    rows = [["Set", "Loop", *CORES, "Spills"], ["---"] * 2 + ["---:"] * (len(CORES) + 1)]
    for kernel in KERNELS:
        loops = [main_loop(kernel, compiler) for compiler in COMPILERS]
        shares = [
            " / ".join(f"{share_of_peak(kernel, loop, core):.2f}" for loop in loops)
            if name in _CORES_OF.get(kernel.isa, CORES)
            else ""
            for name, core in CORES.items()
        ]
        rows.append(
            [kernel.isa, kernel.title, *shares, " / ".join(str(spills(kernel, x)) for x in loops)]
        )
    return rows


def main() -> None:
    spilling = [
        f"{kernel.title} on {kernel.isa}, by {compiler}"
        for kernel in KERNELS
        for compiler in COMPILERS
        if spills(kernel, main_loop(kernel, compiler))
    ]
    if spilling:
        sys.exit(f"These loops spill vectors to the stack: {'; '.join(spilling)}.")


if __name__ == "__main__":
    main()
