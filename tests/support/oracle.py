"""docs/numerics.md in NumPy, sharing no code with the library."""

import math
from fractions import Fraction

import numpy as np

FLOAT_MODES = ("half_even", "half_away", "toward_zero")
FIXED_POINT_MODES = ("double", "double_up", "single")
MODES = FLOAT_MODES + FIXED_POINT_MODES
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def code_range(qtype):
    low = -(2 ** (qtype.bits - 1)) if qtype.signed else 0
    return low + qtype.narrow, low + 2**qtype.bits - 1


def saturate(codes, qtype):
    return np.clip(codes, *code_range(qtype)).astype(qtype.dtype)


def round_float(x, rounding):
    x = np.asarray(x, np.float64)
    if rounding == "half_away":
        return np.copysign(np.floor(np.abs(x) + 0.5), x)
    return {"half_even": np.rint, "toward_zero": np.trunc}[rounding](x)


@np.errstate(all="ignore")
def quantize(x, scale, zero_point, qtype, rounding="half_even"):
    steps = round_float(np.asarray(x).astype(np.float32) / np.float32(scale), rounding)
    return saturate(np.where(np.isnan(steps), 0, steps) + zero_point, qtype)


@np.errstate(all="ignore")
def dequantize(codes, scale, zero_point, dtype=np.float32):
    centred = np.asarray(codes, np.int64) - zero_point
    return (centred.astype(np.float32) * np.float32(scale)).astype(dtype)


@np.vectorize(otypes=[np.int64, np.int64])
def quantize_multiplier(real):
    if real == 0:
        return 0, 0
    fraction, exponent = math.frexp(real)
    multiplier, shift = math.floor(Fraction(fraction) * 2**31 + Fraction(1, 2)), -exponent
    if multiplier == 2**31:
        multiplier, shift = 2**30, shift - 1
    return (0, 0) if shift > 31 else (INT32_MAX, -30) if shift < -30 else (multiplier, shift)


def rescale(a, multiplier, shift, rounding):
    a, m, n = (np.asarray(value, np.int64) for value in (a, multiplier, shift))
    if rounding in FLOAT_MODES:
        return round_float(a.astype(np.float32) * np.float32(m * 2.0 ** (-31 - n)), rounding)
    if rounding == "single":
        return (a * m + 2 ** (30 + n)) // 2 ** (31 + n)
    a = np.clip(a * 2 ** np.maximum(-n, 0), INT32_MIN, INT32_MAX)
    high, divisor = (a * m + 2**30) // 2**31, 2 ** np.maximum(n, 0)
    if rounding == "double_up":
        return (2 * high + divisor) // (2 * divisor)
    return np.sign(high) * ((2 * np.abs(high) + divisor) // (2 * divisor))


def output_stage(acc, multiplier, shift, qtype, rounding="double", bias=0, zero_point=0):
    biased = np.clip(np.asarray(acc, np.int64) + bias, INT32_MIN, INT32_MAX)
    return saturate(rescale(biased, multiplier, shift, rounding) + zero_point, qtype)


def requantize(codes, input_scale, input_zero_point, scale, zero_point, qtype, rounding):
    if rounding in FLOAT_MODES:
        x = dequantize(codes, input_scale, input_zero_point)
        return quantize(x, scale, zero_point, qtype, rounding)
    ratio = np.float64(np.float32(input_scale)) / np.float64(np.float32(scale))
    centred = np.asarray(codes, np.int64) - input_zero_point
    return output_stage(centred, *quantize_multiplier(ratio), qtype, rounding, 0, zero_point)


def fake_quantize(x, scale, zero_point, qtype, rounding="half_even"):
    reals = dequantize(quantize(x, scale, zero_point, qtype, rounding), scale, zero_point, x.dtype)
    return np.where(x != x, x, reals)


@np.errstate(all="ignore")
def fake_quantize_slopes(x, scale, zero_point, qtype, rounding="half_even"):
    """Each element's derivative in x, in the scale and in the zero point, in float64."""
    steps = np.float64(x.astype(np.float32) / np.float32(scale))
    rounded = round_float(steps, rounding)
    kept = np.clip(rounded + zero_point, *code_range(qtype)) - zero_point
    inside = kept == rounded
    slopes = inside * 1.0, np.where(inside, rounded - steps, kept), np.where(inside, 0.0, -scale)
    return [np.where(np.isnan(steps), 0, slope) for slope in slopes]


def minmax_params(x, qtype, axes=None):
    """For data of ordinary size."""
    finite = np.where(np.isfinite(x.astype(np.float32)), x.astype(np.float32), 0)
    above, below = (side.max(axes, keepdims=True, initial=0) for side in (finite, -finite))
    low, high = code_range(qtype)
    if qtype.symmetric:
        width, steps = np.maximum(above, below * qtype.signed), high
    else:
        width, steps = above + below, high - low
    scale = np.where(width == 0, 1, width / np.float32(steps))
    zero_point = np.clip(np.rint(np.float32(low) + below / scale), low, high)
    return scale, np.int32(zero_point) * (not qtype.symmetric)


def same_padding(size, span, stride):
    total = max((-(-size // stride) - 1) * stride + span - size, 0)
    return total // 2, total - total // 2


def windows(images, window, strides=(1, 1), padding="SAME", dilation=(1, 1), fill=0):
    """From NHWC to (N, H', W', C, window height, window width)."""
    spans = [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]
    if padding == "SAME":
        padding = list(map(same_padding, images.shape[1:3], spans, strides))
    padding = [(0, 0)] * 2 if padding == "VALID" else padding
    padded = np.pad(images, [(0, 0), *padding, (0, 0)], constant_values=fill)
    views = np.lib.stride_tricks.sliding_window_view(padded, spans, (1, 2))
    return views[:, :: strides[0], :: strides[1], :, :: dilation[0], :: dilation[1]]


def conv_sums(x, w, groups=1, **options):
    """Of centred codes, NHWC and HWIO."""
    taps = np.split(windows(np.int64(x), w.shape[:2], **options), groups, 3)
    filters = np.split(np.int64(w), groups, 3)
    sums = [np.tensordot(t, f, ((4, 5, 3), (0, 1, 2))) for t, f in zip(taps, filters, strict=True)]
    return np.concatenate(sums, -1)


def clamp_codes(codes, bounds, scale, zero_point, qtype, rounding):
    rounding = rounding if rounding in FLOAT_MODES else "half_away"
    return np.clip(codes, *(quantize(b, scale, zero_point, qtype, rounding) for b in bounds))


def product_codes(sums, a_scale, b_scale, scale, zero_point, qtype, rounding):
    a_scale, b_scale, scale = map(np.float32, (a_scale, b_scale, scale))
    sums = np.clip(sums, INT32_MIN, INT32_MAX)
    if rounding in FLOAT_MODES:
        steps = round_float(np.float32(sums) * (a_scale * b_scale / scale), rounding)
    else:
        ratio = np.float64(a_scale) * np.float64(b_scale) / np.float64(scale)
        if rounding == "float64":
            steps = round_float(sums * ratio, "half_away")
        else:
            steps = rescale(sums, *quantize_multiplier(ratio), rounding)
    return saturate(steps + zero_point, qtype)
