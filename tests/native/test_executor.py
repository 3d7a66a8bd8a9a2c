import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "native"


@pytest.mark.long
def test_the_executor_under_thread_sanitizer(tmp_path):
    sources = [
        HERE / "executor_test.cc",
        NATIVE / "runtime/executor.cc",
        NATIVE / "runtime/team.cc",
    ]
    flags = ["-std=c++17", "-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{NATIVE}"]
    subprocess.run(["c++", *flags, *sources, "-o", tmp_path / "test"], check=True)
    done = subprocess.run([tmp_path / "test"], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0 failures\n", "")
