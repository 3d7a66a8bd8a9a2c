"""The flags with which the CUDA kernels are compiled. This needs nvcc and CMake, but no GPU."""

import os
import re
import subprocess
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[2] / "native"
PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(kernels LANGUAGES CXX)
set(JAXQUANT_CUDA AUTO)
add_library(_native MODULE)
include(native/cuda/build.cmake)
"""


@pytest.mark.long
@pytest.mark.parametrize(("capability", "machine_code"), [("8.0", "sm_80"), ("9.0", "sm_90a")])
def test_a_default_build_has_ptx_for_later_gpus(capability, machine_code, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "native").symlink_to(NATIVE)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {capability}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = ["cmake", "-B", "build", "-G", "Unix Makefiles"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | path, check=True)
    rules = (tmp_path / "build/CMakeFiles/_native.dir/build.make").read_text()
    commands = [line for line in rules.splitlines() if "-gencode" in line]
    assert len(commands) == len(list(NATIVE.rglob("*.cu")))
    for line in commands:
        ptx = "compute_80" if re.search("/(products|attention)/", line) else "compute_75"
        assert re.findall(r",code=(\w+)", line) == [machine_code, ptx]
