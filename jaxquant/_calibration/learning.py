"""Keeps parameters valid while an optimizer trains them."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._types.qparams import MAX_SCALE, MIN_SCALE, QParams
from jaxquant._types.qtype import zero_point_range


def limit_updates(updates: Any, params: Any) -> Any:
    """Shortens an optimizer's updates so that every QParams in `params` stays valid.

    A step can at most halve a scale, and cannot take a zero point out of its type. An update of
    either that is NaN becomes zero. All other updates pass unchanged. With optax, end the chain
    with `optax.stateless(limit_updates)`.

    Args:
        updates: What will be added to `params`.
        params: Any pytree.

    Example:
        >>> params = QParams(0.5, 120)
        >>> limit_updates(jax.tree.map(lambda leaf: leaf - 400, params), params)
        QParams(scale=-0.25, zero_point=-248, qtype=QASYMM8_SIGNED)
    """
    if params is None:
        raise TypeError(
            "params must be the pytree being trained; pass it to the optimizer's update"
        )
    return jax.tree.map(
        _limit, updates, params, is_leaf=lambda node: node is None or isinstance(node, QParams)
    )


def _limit(update: Any, params: Any) -> Any:
    if not isinstance(update, QParams):
        return update

    def step(change: jax.Array | None, value: jax.Array | None, limits: Any) -> jax.Array | None:
        if change is None or value is None:  # frozen, in a filtered pytree
            return change
        low, high = limits(value)
        return jnp.clip(jnp.where(jnp.isnan(change), 0, change), low - value, high - value)

    return update._replace(
        scale=step(
            update.scale, params.scale, lambda s: (jnp.maximum(s / 2, 2 * MIN_SCALE), MAX_SCALE / 2)
        ),
        zero_point=step(
            update.zero_point, params.zero_point, lambda _: zero_point_range(params.qtype)
        ),
    )
