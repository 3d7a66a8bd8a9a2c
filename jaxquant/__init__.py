"""Quantization for JAX that is exact, fast and native."""

from jaxquant import ops as ops
from jaxquant import tflite as tflite
from jaxquant._calibration.choose import choose_params as choose_params
from jaxquant._calibration.dynamic import quantize_dynamic as quantize_dynamic
from jaxquant._calibration.learning import limit_updates as limit_updates
from jaxquant._calibration.observers import HistogramObserver as HistogramObserver
from jaxquant._calibration.observers import MinMaxObserver as MinMaxObserver
from jaxquant._calibration.observers import MovingAverageObserver as MovingAverageObserver
from jaxquant._model.model import Model as Model
from jaxquant._primitives.dequantize import dequantize as dequantize
from jaxquant._primitives.fake_quantize import fake_quantize as fake_quantize
from jaxquant._primitives.multiplier import quantize_multiplier as quantize_multiplier
from jaxquant._primitives.output_stage import output_stage as output_stage
from jaxquant._primitives.quantize import quantize as quantize
from jaxquant._primitives.requantize import requantize as requantize
from jaxquant._runtime.backend import backends as backends
from jaxquant._runtime.backend import use_backend as use_backend
from jaxquant._types.qarray import QArray as QArray
from jaxquant._types.qparams import QParams as QParams
from jaxquant._types.qtype import QASYMM8 as QASYMM8
from jaxquant._types.qtype import QASYMM8_SIGNED as QASYMM8_SIGNED
from jaxquant._types.qtype import QASYMM16 as QASYMM16
from jaxquant._types.qtype import QSYMM8 as QSYMM8
from jaxquant._types.qtype import QSYMM16 as QSYMM16
from jaxquant._types.qtype import QType as QType
from jaxquant._version import __version__ as __version__
