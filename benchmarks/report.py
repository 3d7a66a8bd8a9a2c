"""Results as a Markdown table and a plot."""

import importlib.metadata
import itertools
import math
from pathlib import Path

import cpuinfo
import jax
import matplotlib.pyplot as plt

from benchmarks.timing import (
    BACKEND,
    CUDA,
    EMPTY,
    FLOAT,
    FLOAT_FILE,
    IN_MODEL,
    LIMIT,
    OURS,
    THREADS,
    Result,
)

_PACKAGES = {
    "ONNX Runtime": "onnxruntime",
    "ONNX Runtime's quantizer": "onnxruntime",
    "LiteRT": "ai-edge-litert",
    FLOAT_FILE: "ai-edge-litert",
    "PyTorch": "torch",
    "llama.cpp": "llama-cpp-python",
}
_OUR_CHOICES = (
    "CUDA kernel",
    "jnp lowering",
    "jaxquant, without jit",
    "jaxquant, unpacked",
    "jaxquant, 8-bit cache",
    "jaxquant, as xnnpack",
    "jaxquant, as micro",
)


def _time(result: Result, name: str) -> str:
    if (microseconds := result.microseconds.get(name)) is None:
        return ""
    return f"{microseconds:,.{int(microseconds < 100)}f}" + "†" * (name in result.inexact)


def _ratios(result: Result) -> dict[str, float]:
    """How many times faster we are. Below 1 we lose."""
    times = dict(result.microseconds)
    ours, limit = times.pop(OURS), times.pop(LIMIT, None)
    times = {name: time for name, time in times.items() if name not in _OUR_CHOICES}
    in_model, empty = times.pop(IN_MODEL, None), times.pop(EMPTY, None)
    ratios = {"× jnp": times["jnp"] / ours} if "jnp" in times else {}
    ratios["× fastest"] = min(times.values()) / ours
    # The difference of near times would be noise.
    net = ours - empty if empty and ours > 1.5 * empty else None
    if net and not result.row.tolerance:
        ratios["the same, less the empty call"] = min(times.values()) / net
    if FLOAT in times and len(times) > 1 and "jnp" not in times and BACKEND != CUDA:
        ratios["× float32"] = times[FLOAT] / ours
    if result.row.tolerance:
        exact = [time for name, time in times.items() if name not in result.inexact]
        ratios["× fastest exact"] = min(exact) / ours
        if net:
            ratios["that, less the empty call"] = min(exact) / net
        if in_model:
            ratios["the same, in a model"] = min(exact) / in_model
    return ratios | ({"× limit": limit / ours} if limit else {})


def line(result: Result) -> str:
    times = [f"{name} {_time(result, name)}" for name in result.microseconds]
    ratios = [f"{ratio:.2f} {name}" for name, ratio in _ratios(result).items()]
    figures = [f"{figure} {name}" for name, figure in result.figures.items() if figure]
    return f"{result.row.group}, {result.row.case}: {'; '.join(times + ratios + figures)}"


def write(suite: str, results: list[Result], folder: Path) -> Path:
    hardware = f"{cpuinfo.get_cpu_info()['brand_raw']}, {THREADS} threads"
    page = folder / f"{suite}-{BACKEND}-{THREADS}-threads.md"
    if suite.startswith("gpu"):
        hardware, page = jax.devices()[0].device_kind, folder / f"{suite}.md"
    names = list(dict.fromkeys(name for result in results for name in result.microseconds))
    ratios = list(dict.fromkeys(name for result in results for name in _ratios(result)))
    others = [*ratios, *dict.fromkeys(name for result in results for name in result.figures)]
    table = [["", "", *names, *others], ["---"] * 2 + ["---:"] * (len(names) + len(others))]
    for result in results:
        shown = result.figures | {
            name: f"{ratio:.2f}" if round(ratio, 2) >= 1 else f"**{ratio:.2f}**"
            for name, ratio in _ratios(result).items()
        }
        times = [_time(result, name) for name in names]
        table.append([*result.row[:2], *times, *(shown.get(name, "") for name in others)])
    packages = ["jax", *(_PACKAGES[name] for name in names if name in _PACKAGES)]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    tolerance = max(result.row.tolerance for result in results)
    leeway = f" by more than {tolerance} in a code" if tolerance else ""
    is_marked = any(result.inexact for result in results)
    mark = f"† marks a result that differs from ours{leeway}.\n" * is_marked

    folder.mkdir(parents=True, exist_ok=True)
    figure = ""
    if "jnp" in names:
        _plot(results, [name for name in names if name != EMPTY], page.with_suffix(".png"))
        figure = f"![Speed relative to jnp]({page.stem}.png)\n\n"
    elif suite == "models":
        _plot_ratios(results, f"{hardware}, {BACKEND}", page.with_suffix(".png"))
        figure = f"![Speed relative to XNNPACK]({page.stem}.png)\n\n"
    page.write_text(
        f"# Benchmark: {suite}\n\n"
        f"{hardware}, back end `{BACKEND}`; "
        f"{versions}.\nWritten by `python -m benchmarks --suite {suite}`; see the "
        "[method](../performance.md).\n\n"
        "Times are microseconds per call. A ratio is the other's time over ours, in bold where we "
        f"are slower.\n{mark}\n{figure}" + "".join(f"| {' | '.join(cells)} |\n" for cells in table),
        encoding="utf-8",
    )
    return page


def _plot_ratios(results: list[Result], hardware: str, path: Path) -> None:
    cases = list(dict.fromkeys(result.row.case for result in results))
    groups = [
        (name, list(rows)) for name, rows in itertools.groupby(results, lambda r: r.row.group)
    ]
    figure, panel = plt.subplots(figsize=(8, 2.9), layout="constrained")
    for index, (name, rows) in enumerate(groups):
        places = [cases.index(r.row.case) + (index + 0.5) * 0.8 / len(groups) - 0.4 for r in rows]
        ratios = [_ratios(result)["× fastest"] for result in rows]
        bars = panel.barh(places, ratios, 0.8 / len(groups), label=name)
        panel.bar_label(bars, fmt="%.2f", fontsize=8, padding=2)
    panel.axvline(1, color="black", linewidth=1)
    panel.set_yticks(range(len(cases)), cases)
    panel.set(
        xlabel=f"speed relative to LiteRT with XNNPACK ({hardware})", ylim=(len(cases) - 0.5, -0.5)
    )
    panel.margins(x=0.08)
    panel.legend()
    figure.savefig(path, dpi=90)


def _plot(results: list[Result], names: list[str], path: Path) -> None:
    groups = [
        (name, list(rows)) for name, rows in itertools.groupby(results, lambda r: r.row.group)
    ]
    heights = [
        max(len(rows) for _, rows in groups[i : i + 2]) + 2 for i in range(0, len(groups), 2)
    ]
    figure, panels = plt.subplots(
        math.ceil(len(groups) / 2),
        2,
        figsize=(11, 0.5 + 0.24 * sum(heights)),
        height_ratios=heights,
        sharex=True,
        squeeze=False,
        layout="constrained",
    )
    markers = {}
    for panel, group in itertools.zip_longest(panels.flat, groups):
        if group is None:
            panel.remove()
            continue
        (title, rows), shapes = group, itertools.cycle("o|s^xD+v*P<>")
        for index, name in enumerate(names):
            speeds = [r.microseconds["jnp"] / r.microseconds.get(name, math.nan) for r in rows]
            (markers[name],) = panel.plot(
                speeds, [r.row.case for r in rows], next(shapes), zorder=len(names) - index
            )
        panel.axvline(1, color="0.8")
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:.2g}")
        panel.set_title(title, fontsize=10)
        panel.set_ylim(len(rows) - 0.5, -0.5)
    figure.supxlabel("speed relative to jitted jnp", fontsize=10)
    figure.legend(markers.values(), markers.keys(), loc="outside upper center", ncols=len(names))
    figure.savefig(path, dpi=80)
