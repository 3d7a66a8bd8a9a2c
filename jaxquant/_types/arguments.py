"""Turns arguments, as users bring them, into what the primitives take, or says why it cannot."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# Host values stay NumPy arrays until they are checked, since float64 and int64 would not survive.
AnyArray = jax.Array | np.ndarray
ArrayLike = jax.typing.ArrayLike | Sequence[Any]

FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(jnp.bfloat16))


class Rule(NamedTuple):
    """What every element of an argument must be."""

    name: str
    must_be: str
    holds: Callable[[Any], Any]

    def enforce(self, array: AnyArray) -> None:
        """Raises ValueError if `array` is concrete and breaks the rule."""
        if is_concrete(array):
            values = np.asarray(array)
            broken = ~self.holds(values)
            if broken.any():
                first = np.broadcast_to(values, broken.shape)[broken][0]
                raise ValueError(f"{self.name} must be {self.must_be}, got {first!s}")


def in_range(name: str, low: int, high: int, of: str = "") -> Rule:
    must_be = f"{low}" if low == high else f"from {low} to {high}"
    return Rule(name, must_be + (of and f" for {of}"), lambda v: (v >= low) & (v <= high))


def is_concrete(array: AnyArray) -> bool:
    """Returns whether this process can read the values: they are neither traced nor remote."""
    if isinstance(array, jax.core.Tracer):
        return False
    return not isinstance(array, jax.Array) or array.is_fully_addressable


def namespace_of(tree: Any) -> Any:
    """Returns NumPy, which compiles nothing, if every array in `tree` is concrete, or else jnp."""
    return np if all(map(is_concrete, jax.tree.leaves(tree))) else jnp


def on_host(array: AnyArray) -> Any:
    """Moves a concrete array to NumPy, where rearranging it compiles nothing. Others stay."""
    return np.asarray(array) if is_concrete(array) else array


def as_numbers(name: str, value: Any) -> AnyArray:
    """`value` as an array of integers or floats, with its dtype unchanged."""
    try:
        if isinstance(value, list | tuple) and any(
            isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)
        ):
            value = jnp.asarray(value)
        array = value if isinstance(value, jax.Array) else np.asarray(value)
        if array.dtype == object and all(isinstance(item, int | float) for item in array.ravel()):
            array = array.astype(np.float64)  # Python integers past 64 bits
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}") from None
    if not (is_integer(array) or jnp.issubdtype(array.dtype, jnp.floating)):
        got = array.dtype if hasattr(value, "dtype") else type(value).__name__
        raise TypeError(f"{name} must be an array of real numbers, got {got}")
    return array


def is_integer(array: AnyArray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def _has_no_chosen_dtype(value: Any) -> bool:
    """True for Python numbers and lists of them, also after they have passed through `jit`."""
    return getattr(value, "weak_type", not hasattr(value, "dtype"))


def cast(array: AnyArray, dtype: DTypeLike) -> jax.Array:
    """Converts to a JAX array. A concrete one stays so inside `jit`, for later checks to read."""
    if isinstance(array, jax.core.Tracer):
        return jnp.asarray(array, dtype)
    if isinstance(array, np.ndarray | np.generic):
        with np.errstate(over="ignore"):
            array = array.astype(dtype, copy=False)
    elif array.dtype == dtype and not array.weak_type:
        return array
    with jax.ensure_compile_time_eval():
        return jnp.asarray(array, dtype)


def as_floats(name: str, value: Any) -> jax.Array:
    """Real data in float32, float16 or bfloat16. Other floats become float32."""
    array = as_numbers(name, value)
    if is_integer(array) and not _has_no_chosen_dtype(value):
        raise TypeError(
            f"{name} must be float32, float16 or bfloat16, got {array.dtype}; "
            "if these integers are real values, convert them with .astype('float32')"
        )
    return cast(array, array.dtype if array.dtype in FLOAT_DTYPES else np.float32)


def as_integers(name: str, value: Any, dtype: DTypeLike) -> jax.Array:
    """Integer data of `dtype`. Python's and NumPy's default integers are converted if they fit."""
    array, dtype = as_numbers(name, value), np.dtype(dtype)
    if array.dtype != dtype:
        is_default = _has_no_chosen_dtype(value) or (array.dtype == np.int64 and is_concrete(array))
        if not (is_default and (is_integer(array) or array.size == 0)):
            raise TypeError(f"{name} must be {dtype}, got {array.dtype}")
        in_range(name, jnp.iinfo(dtype).min, jnp.iinfo(dtype).max, dtype.name).enforce(array)
        array = saturate(array, dtype)
    return cast(array, dtype)


def saturate(array: AnyArray, dtype: DTypeLike) -> AnyArray:
    """Clamps integers to the range of `dtype`, so that a conversion cannot wrap."""
    if not is_integer(array) or np.can_cast(array.dtype, dtype):
        return array
    own, wanted = jnp.iinfo(array.dtype), jnp.iinfo(dtype)
    return array.clip(max(own.min, wanted.min), min(own.max, wanted.max))


def as_float_dtype(name: str, value: Any) -> np.dtype:
    dtype = as_dtype(value)
    if dtype is None or dtype not in FLOAT_DTYPES:
        got = repr(value) if dtype is None else dtype
        raise TypeError(f"{name} must be float32, float16 or bfloat16, got {got}")
    return dtype


def as_dtype(value: Any) -> np.dtype | None:
    """The dtype that `value` names, if it names one."""
    if isinstance(value, str | type | np.dtype):
        try:
            return jnp.dtype(value.lower() if isinstance(value, str) else value)
        except TypeError:
            pass
    return None


def as_int(name: str, value: Any) -> int:
    if not isinstance(value, bool | jax.core.Tracer):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be a concrete integer, got {value!r}")


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def as_real(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer) or as_numbers(name, value).ndim != 0:
        raise TypeError(f"{name} must be one concrete number, got {value!r}")
    return float(value)


def as_axis(name: str, value: Any, ndim: int) -> int:
    axis = as_int(name, value)
    if not -ndim <= axis < ndim:
        fits = f"from {-ndim} to {ndim - 1}" if ndim else "None"
        raise ValueError(f"{name} must be {fits} for an array of {ndim} dimensions, got {axis}")
    return axis % ndim


def as_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """One of `choices`, given in either letter case."""
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def require_instance(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        got = "an array" if isinstance(value, jax.Array | np.ndarray) else type(value).__name__
        raise TypeError(f"{name} must be a {kind.__name__}, got {got}")
