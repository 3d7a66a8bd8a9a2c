"""Models to ONNX files. It needs the extra `jaxquant[onnx]`."""

from jaxquant.onnx._save import save as save
