"""Models to and from .tflite files. It needs the extra `jaxquant[tflite]`."""

from jaxquant.tflite._load import load as load
from jaxquant.tflite._save import save as save
from jaxquant.tflite._sources import save_sources as save_sources
