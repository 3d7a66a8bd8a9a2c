"""Imports the package onnx when it is first needed."""

import importlib
from types import ModuleType


def onnx_package() -> ModuleType:
    try:
        return importlib.import_module("onnx")
    except ImportError as error:
        raise ImportError(
            "jaxquant.onnx needs the package onnx: pip install 'jaxquant[onnx]'"
        ) from error
