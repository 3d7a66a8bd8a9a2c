"""Cross-compiles the NEON kernels to assembly, and asks llvm-mca how fast their loops run.

Needs Debian's g++-aarch64-linux-gnu, clang and llvm-19, and no Arm processor.
"""

import functools
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent
CORES = {"Cortex-A55": "cortex-a55", "Neoverse N1": "neoverse-n1", "Neoverse V1": "neoverse-v1"}
COMPILERS = {"GCC": "aarch64-linux-gnu-g++", "clang": "clang++ --target=aarch64-linux-gnu"}
_ITERATIONS = 200
# These are the flags of CMakeLists.txt.
_FLAGS = "-std=c++17 -O3 -ffp-contract=off -fno-trapping-math"
_SETS = {"neon": "", "dotprod": "-march=armv8.2-a+dotprod", "i8mm": "-march=armv8.2-a+dotprod+i8mm"}
_FOR_GCC = {
    "neon": "-mtune=cortex-a53 -fno-sched-pressure",
    "fused/product": "-mtune=cortex-a55 -fno-sched-pressure",
    "attention/many_rows": "-fno-schedule-insns",
    "product/multiply": "-fno-schedule-insns",
}


def _run(command: str, given: str | None = None) -> str:
    return subprocess.run(
        command.split(), input=given, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def version_of(compiler: str) -> str:
    option = "-dumpfullversion" if compiler == "GCC" else "-dumpversion"
    return _run(f"{COMPILERS[compiler]} {option}").strip()


@functools.cache
def functions(source: str, isa: str = "neon", compiler: str = "GCC") -> dict[str, str]:
    """Returns the assembly of each function in a file of kernels, by its demangled name."""
    tuning = " ".join(_FOR_GCC.get(key, "") for key in (isa, source)) if compiler == "GCC" else ""
    assembly = _run(
        f"{COMPILERS[compiler]} {_FLAGS} {_SETS[isa]} {tuning} -DJQ_ISA={isa} -S -o - -Inative "
        f"-Inative/isa/{isa} -Inative/isa/neon native/kernels/{source}.cc"
    )
    assembly = re.sub(r"\n+", "\n", re.sub(r"[ \t]*//.*|\t\.p2align.*|#(NO_)?APP", "", assembly))
    # Inline assembly has a space after its mnemonic.
    assembly = re.sub(r"^(\t\w+) ", r"\1\t", assembly, flags=re.MULTILINE)
    found = dict(re.findall(r"^(_Z\S+):\n(.*?)\.cfi_endproc", assembly, re.MULTILINE | re.DOTALL))
    names = _run("c++filt", given="\n".join(found)).splitlines()
    return dict(zip(names, found.values(), strict=True))


def innermost_loops(assembly: str) -> list[str]:
    """Returns each run of instructions that ends in a branch back to its own start."""
    loops = re.finditer(r"^(\.L\w+):\n(?:\t.*\n)*?\t[\w.]+\t(?:\w+, )?\1\n", assembly, re.MULTILINE)
    return [loop[0] for loop in loops]


def _report(instructions: str, core: str) -> str:
    return _run(
        f"llvm-mca-19 -mtriple=aarch64 -mcpu={core} -iterations={_ITERATIONS}", instructions
    )


def cycles(loop: str, core: str) -> float:
    return int(re.findall(r"Total Cycles: +(\d+)", _report(loop, core))[0]) / _ITERATIONS


def least_cycles(instructions: str, core: str) -> float:
    """Returns the cycles that they would take if none waited for another's result."""
    return float(re.findall(r"Block RThroughput: +([\d.]+)", _report(instructions, core))[0])
