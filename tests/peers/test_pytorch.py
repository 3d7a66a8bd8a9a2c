"""Values and gradients beside PyTorch's learnable fake quantization."""

import jax
import numpy as np
import pytest

import jaxquant as jq

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("lsq_scaling", [False, True])
@pytest.mark.parametrize("qtype", [jq.QType(3), jq.QASYMM8], ids=repr)
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_learnable_fake_quantize(backend, axis, qtype, lsq_scaling):
    import torch

    rng, shape = np.random.default_rng(0), (30, 50)
    count = 1 if axis is None else shape[axis]
    scale = np.float32(rng.uniform(0.1, 2, count))
    # Per tensor, PyTorch's backward pass takes a negative zero point for the next one up.
    zero_point = np.float32(rng.integers(1 if axis is None else qtype.qmin, qtype.qmax, count))
    # PyTorch multiplies by the reciprocal, so the data stays away from ties.
    steps = rng.integers(-(2**qtype.bits), 2**qtype.bits, shape) + rng.uniform(-0.4, 0.4, shape)
    x = np.float32(steps * (scale[:, None] if axis == 0 else scale))
    cotangent = np.float32(rng.normal(size=shape))

    tensors = [torch.tensor(array, requires_grad=True) for array in (x, scale, zero_point)]
    limits = (qtype.qmin, qtype.qmax, (x.size / count * qtype.qmax) ** -0.5 if lsq_scaling else 1)
    if axis is None:
        theirs = torch._fake_quantize_learnable_per_tensor_affine(*tensors, *limits)
    else:
        theirs = torch._fake_quantize_learnable_per_channel_affine(*tensors, axis, *limits)
    theirs.backward(torch.tensor(cotangent))

    ours, backward = jax.vjp(
        lambda x, params: jq.fake_quantize(x, params, lsq_scaling=lsq_scaling),
        x,
        jq.QParams(scale, zero_point, qtype, axis=axis),
    )
    np.testing.assert_array_equal(ours, theirs.detach())
    for found, tensor in zip(jax.tree.leaves(backward(cotangent)), tensors, strict=True):
        np.testing.assert_allclose(found, tensor.grad, atol=1e-5 * float(tensor.grad.abs().max()))
