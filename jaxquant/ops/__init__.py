"""Operators on quantized arrays. docs/operators.md lists them."""

from jaxquant.ops._conv import conv as conv
from jaxquant.ops._conv import im2col as im2col
from jaxquant.ops._matmul import matmul as matmul
from jaxquant.ops._packing import PackedWeights as PackedWeights
from jaxquant.ops._packing import pack as pack
from jaxquant.ops._preparation import fold_batch_norm as fold_batch_norm
from jaxquant.ops._preparation import quantize_bias as quantize_bias
