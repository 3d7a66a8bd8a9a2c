"""Calls Arm Compute Library through peers/acl_driver.cc."""

import ctypes

import numpy as np

import jaxquant as jq


class Operand(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_char_p),
        ("rank", ctypes.c_int),
        ("sizes", ctypes.c_int * 4),
        ("scale", ctypes.c_float),
        ("zero_point", ctypes.c_int),
    )


def _described(like, values):
    if like is None:
        return Operand()
    sizes = (*values.shape[::-1], 1, 1, 1, 1)[:4]
    kind, *parameters = (values.dtype.name, 1, 0)
    if isinstance(like, jq.QArray):
        kind, *parameters = (
            repr(like.qtype),
            *(np.ravel(p)[0].item() for p in (like.scale, like.zero_point)),
        )
    return Operand(values.ctypes.data, kind.encode(), values.ndim, sizes, *parameters)


def run(name, inputs, results, *options):
    """Gives ACL's codes for each of `results`, of which only the shapes and parameters are used."""
    arrays = [*inputs, *results]
    buffers = [np.array(getattr(a, "values", a), order="C") for a in arrays]
    for buffer in buffers[len(inputs) :]:
        buffer[...] = 0
    status = ctypes.CDLL("libacl_driver.so").acl_run(
        name.encode(),
        (Operand * len(arrays))(*map(_described, arrays, buffers)),
        len(arrays),
        len(results),
        (ctypes.c_double * 8)(*map(float, options)),
    )
    assert status == 0
    return buffers[len(inputs) :]
