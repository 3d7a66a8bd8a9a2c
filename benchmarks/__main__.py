"""`python -m benchmarks`: times the suites and writes their tables and plots."""

import argparse
import importlib
import re
from pathlib import Path

from benchmarks import report, timing

SUITES = (
    "primitives",
    "training",
    "layers",
    "operators",
    "conversion",
    "blocks",
    "formats",
    "widths",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--suite",
        nargs="+",
        choices=(
            *SUITES,
            "models",
            "language",
            "gguf_files",
            "onnx_files",
            "encoder",
            "accuracy",
            "gpu",
            "gpu_language",
            "gpu_products",
        ),
        default=SUITES,
        type=str.lower,
    )
    parser.add_argument("--rows", type=re.compile, help="time only matching rows; write nothing")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contender gets")
    parser.add_argument("--output", type=Path, default=Path("docs/benchmarks"), help="a folder")
    arguments = parser.parse_args()

    for suite in arguments.suite:
        results = []
        for row in importlib.import_module(f"benchmarks.{suite}").rows():
            if not arguments.rows or arguments.rows.search(f"{row.group} {row.case}"):
                results.append(timing.measure(row, arguments.rounds))
                print(report.line(results[-1]), flush=True)
        if not arguments.rows:
            print("wrote", report.write(suite, results, arguments.output))


main()
