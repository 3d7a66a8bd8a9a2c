import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import ops

TO = jq.QParams(1)


def ones(*shape, qtype="int8", axis=None):
    scale = 1 if axis is None else np.arange(1.0, 1 + shape[axis])
    return jq.QArray(np.ones(shape, int), jq.QParams(scale, 0, qtype, axis=axis))


def matmul(a=None, b=None, **options):
    return ops.matmul(ones(2, 3) if a is None else a, b or ones(3, 4), **{"to": TO} | options)


def conv(x=None, w=None, **options):
    return ops.conv(x or ones(1, 5, 5, 4), w or ones(3, 3, 4, 6), **{"to": TO} | options)


CALLS = {
    "a must be a QArray, got an array": lambda: matmul(np.ones((2, 3), np.int8)),
    r"got shapes \(2, 5\) and \(3, 4\)": lambda: matmul(ones(2, 5)),
    "batch axes of a and b": lambda: matmul(ones(2, 2, 3), ones(5, 3, 4)),
    "a must be quantized per tensor or per row": lambda: matmul(ones(2, 3, axis=1)),
    "b must be quantized per tensor or per column": lambda: matmul(b=ones(3, 4, axis=0)),
    "or be QSYMM16, got QASYMM16": lambda: matmul(ones(2, 3, qtype="QASYMM16")),
    "bias must be int32, got float": lambda: matmul(bias=[0.5] * 4),
    "bias must be int32, got int16": lambda: matmul(bias=np.zeros(4, np.int16)),
    r"bias must have shape \(4,\)": lambda: matmul(bias=[1, 2, 3]),
    "at most 33025.* got 33026": lambda: matmul(ones(1, 33026), ones(33026, 1)),
    "to must be a QParams.* got int8": lambda: matmul(to=jnp.int8),
    "activation must be.* got 'gelu'": lambda: matmul(activation="gelu"),
    "low <= high": lambda: matmul(activation=(2, 1)),
    "None or 'relu' for int32": lambda: matmul(to=jnp.int32, activation="relu6"),
    "rounding must be": lambda: matmul(rounding="stochastic"),
    "packed from a matrix": lambda: matmul(b=ops.pack(ones(1, 3, 4))),
    "as `pack` gave it": lambda: matmul(
        b=jax.tree.map(lambda a: a[:1, ...].T, ops.pack(ones(3, 4)))
    ),
    "x must have 8 channels": lambda: conv(groups=2),
    "groups must divide the 6": lambda: conv(groups=4),
    "groups must be 1, as when": lambda: conv(w=ops.pack(ones(3, 3, 2, 6)), groups=2),
    "NHWC and HWIO": lambda: conv(w=ones(4, 6)),
    "x must be quantized per tensor or per example": lambda: conv(ones(1, 5, 5, 4, axis=3)),
    "w must be quantized per tensor or per output": lambda: conv(w=ones(3, 3, 4, 6, axis=2)),
    "strides must be an integer from 1": lambda: conv(strides=0),
    "padding must be one of": lambda: conv(padding="full"),
    "padding must be an integer from 0": lambda: conv(padding=-1),
    "a window must fit": lambda: conv(padding="VALID", dilation=3),
    "within int32": lambda: ops.quantize_bias([1e9], jq.QParams(0.1), TO),
    "variance . epsilon must be positive": lambda: ops.fold_batch_norm([[1]], mean=0, variance=-1),
    "no gradient": lambda: jax.grad(
        lambda s: matmul(jq.QArray([1, 2, 3], jq.QParams(s)), to=jnp.float32).sum()
    )(1.0),
}


@pytest.mark.parametrize("message", CALLS)
def test_a_clear_error(message):
    with pytest.raises((TypeError, ValueError), match=message):
        CALLS[message]()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": np.int64(3)}, "groups do not divide"),
        ({"packed": True}, "weights do not match"),
        ({"window": np.int64([3, 3])}, "does not match the windows"),
        ({"strides": np.int64([0, 1])}, "out of range"),
        ({"padding": np.int64([0])}, "wrong length"),
    ],
)
def test_the_handler_has_its_own_checks(on_cpu, change, message):
    x, w = jax.tree.leaves(ones(1, 5, 5, 4)), jax.tree.leaves(ones(1, 1, 4, 4))
    attributes = dict.fromkeys(("window", "strides", "dilation"), np.int64([1, 1]))
    attributes.update(padding=np.int64([0] * 4), groups=np.int64(1), packed=False)
    attributes.update(backend="auto", rounding="double", qmin=np.int32(0), qmax=np.int32(9))
    attributes.update(low=np.float32(0), high=np.float32(9))
    call = jax.ffi.ffi_call("jaxquant_product_v1", x[0])
    operands = (*x, *w, x[2], x[1], x[1])
    assert (np.asarray(call(*operands, **attributes)) == 5).all()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call(*operands, **attributes | change).block_until_ready()
