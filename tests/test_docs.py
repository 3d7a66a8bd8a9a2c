"""The examples in the docs, the docstrings and examples/ run, and print what they say."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxquant as jq

ROOT = Path(__file__).resolve().parent.parent
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
}


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize(
    "page", sorted(page for page in PAGES if "```python" in PAGES[page]), ids=lambda page: page.name
)
def test_page(page, capsys, tmp_path, monkeypatch):
    """The comment after each `print` is its output."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(compile(code, page, "exec"), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code) != []


def test_docstrings():
    modules = [m.name for m in pkgutil.walk_packages(jq.__path__, "jaxquant.")]
    names = {**vars(jq), "jax": jax, "jnp": jax.numpy}
    results = [doctest.testmod(importlib.import_module(m), extraglobs=names) for m in modules]
    assert sum(result.attempted for result in results) > 5
    assert sum(result.failed for result in results) == 0


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            path = (page.parent / target).resolve() if target else page
            assert path.exists(), f"{page.name} links to {target}"
            assert not anchor or anchor in anchors(PAGES[path]), f"{page.name} links to #{anchor}"


def test_the_reference_has_every_public_name():
    for name in vars(jq):
        assert name.startswith("_") or re.search(rf"`{name}\b", PAGES[ROOT / "docs/api.md"]), name
    for name in vars(jq.ops):
        assert name.startswith("_") or f"`{name}`" in PAGES[ROOT / "docs/operators.md"], name


def accuracies(output):
    return [float(figure) for figure in re.findall(r"^  \S.* ([\d.]+)%$", output, re.MULTILINE)]


@pytest.mark.thorough
def test_the_demo():
    output = run_example("digits.py")
    in_float, in_int8, narrow, tuned = accuracies(output)
    assert in_int8 > in_float - 1 > 95
    assert tuned > 90 > narrow
    assert re.search(r"from simulate +0\n +from LiteRT +0\n", output)


@pytest.mark.long
def test_the_keyword_spotter_goes_from_training_to_sources_and_onnx(tmp_path):
    output = run_example("keyword_spotting.py", "--output", tmp_path)
    assert [float(figure) > 95 for figure in re.findall(r"([\d.]+)%", output)] == [True] * 3
    assert {path.suffix for path in tmp_path.iterdir()} == {".cc", ".h", ".onnx"}
    assert "kVariableCount = 1;" in (tmp_path / "keywords_data.h").read_text()


@pytest.mark.long
def test_fashion_mnist(tmp_path):
    output = run_example("fashion_mnist.py", "--steps", "40", "--output", tmp_path / "cnn.tflite")
    in_float, in_int8, *_ = accuracies(output)
    assert in_int8 > in_float - 0.5 > 70
    assert re.search(r"from simulate +0\n +from LiteRT +0,", output)


@pytest.mark.long
def test_resnet18_agrees_with_float():
    best, among_five = accuracies(run_example("resnet18.py", "--method", "minmax"))
    assert best > 70
    assert among_five > 95


def figures_of(output):
    """The decibels of the model, its megabytes and its share of float's, and LiteRT's decibels."""
    return map(float, re.findall(r"([\d.]+) (?:dB|MB|of float)", output))


@pytest.mark.long
def test_distilbert_converts_whole(tmp_path):
    output = run_example("distilbert.py", "--length", "32", "--output", tmp_path / "model.tflite")
    decibels, megabytes, _, in_litert = figures_of(output)
    assert min(decibels, in_litert) > 25
    assert megabytes < 72


@pytest.mark.long
def test_dinov2_converts_whole(tmp_path):
    decibels, _, share, in_litert = figures_of(
        run_example("dinov2.py", "--output", tmp_path / "model.tflite")
    )
    assert min(decibels, in_litert) > 20
    assert share < 0.3


def test_the_person_detector(models):
    names = ("person_detect.tflite", "person.bmp", "no_person.bmp")
    output = run_example("inspect_tflite.py", *(models / name for name in names))
    assert re.findall(r"class (\d)", output) == ["1", "0"]
    assert re.findall(r"^ +[\d,]+ +(\d+)  '", output, re.MULTILINE) == ["0"] * 64


@pytest.mark.long
def test_the_primitives_alone_keep_their_accuracy():
    output = run_example("by_hand.py")
    in_float, in_integers = map(float, re.findall(r"([\d.]+)%", output))
    assert in_float > 95
    assert in_integers > in_float - 1
    assert re.search(r"output_stage +2\n", output)


@pytest.mark.long
def test_training_recovers_what_few_bits_lose(tmp_path):
    output = run_example("bit_widths.py", "--plot", tmp_path / "plot.png")
    rows = re.findall(r"^ +(\d) +([\d.]+) \+- \S+ +([\d.]+)", output, re.MULTILINE)
    assert [bits for bits, *_ in rows] == ["8", "4", "3", "2"]
    assert all(float(aware) > 90 for *_, aware in rows)
    assert float(rows[-1][1]) < 80
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_int8_embeddings_stay_close_to_float():
    output = run_example("embeddings.py")
    assert float(re.search(r"lowest ([\d.]+)", output)[1]) > 0.99


@pytest.mark.long
def test_two_processes_train_as_one_does():
    output = run_example("data_parallel.py")
    assert [float(figure) > 85 for figure in re.findall(r"([\d.]+)%", output)] == [True, True]
    first, last = map(float, re.search(r"(\S+) at first, (\S+) at last", output).groups())
    assert first < 1e-4
    assert last < 0.01
