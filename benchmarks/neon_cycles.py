"""`python -m benchmarks.neon_cycles`: estimates the NEON inner loops with llvm-mca.

Needs Debian's g++-aarch64-linux-gnu and llvm-19, and no Arm processor.
"""

import functools
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/benchmarks/neon-estimates.md"
CORES = {"Cortex-A55": "cortex-a55", "Neoverse N1": "neoverse-n1", "Neoverse V1": "neoverse-v1"}
ITERATIONS = 200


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


def _run(*command: str, given: str | None = None) -> str:
    return subprocess.run(
        command, input=given, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@functools.cache
def _functions(source: str) -> dict[str, str]:
    """Each function's assembly, by its demangled name."""
    flags = "-std=c++17 -O3 -ffp-contract=off -fno-trapping-math -DJQ_ISA=neon -S -o -"
    flags += " -mtune=cortex-a53 -fno-sched-pressure"  # as in CMakeLists.txt
    paths = f"-Inative -Inative/isa/neon native/kernels/{source}.cc"
    assembly = _run("aarch64-linux-gnu-g++", *flags.split(), *paths.split())
    found = dict(re.findall(r"^(_Z\S+):\n(.*?)\.cfi_endproc", assembly, re.MULTILINE | re.DOTALL))
    names = _run("c++filt", given="\n".join(found)).splitlines()
    return dict(zip(names, found.values(), strict=True))


def _instructions(loop: Loop) -> str:
    """The function's first innermost vector loop. The rare, general arithmetic comes after it."""
    (body,) = (
        text for name, text in _functions(loop.source).items() if re.search(loop.function, name)
    )
    innermost = re.finditer(r"^(\.L\d+):\n(?:\t.*\n)*?\t\w+\t(?:\w+, )?\1\n", body, re.MULTILINE)
    return next(match[0] for match in innermost if re.search(r"\bv\d+\.", match[0]))


def _cycles(loop: Loop, core: str) -> float:
    options = f"-mtriple=aarch64 -mcpu={core} -iterations={ITERATIONS}".split()
    report = _run("llvm-mca-19", *options, given=_instructions(loop))
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS / loop.elements


def main() -> None:
    table = [["Inner loop", *CORES], ["---"] + ["---:"] * len(CORES)]
    for loop in LOOPS:
        table.append([loop.title, *(f"{_cycles(loop, core):.3g}" for core in CORES.values())])
    compiler = _run("aarch64-linux-gnu-g++", "-dumpfullversion").strip()
    text = (
        "# NEON: estimated cycles per element\n\n"
        f"These are **estimates** by llvm-mca 19 for the code of GCC {compiler}, with 8-bit codes "
        "and all data\nin the L1 cache. The NEON kernels have run only under qemu, never on an Arm "
        "processor.\nWritten by `python -m benchmarks.neon_cycles`.\n\n"
    ) + "".join(f"| {' | '.join(cells)} |\n" for cells in table)
    PAGE.parent.mkdir(parents=True, exist_ok=True)
    PAGE.write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
