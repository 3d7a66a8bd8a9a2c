"""An LSTM's time steps as one equation, which only a model's prepared call can run.

`run_lstm` defines its results, and runs wherever that call does not.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import nearest_zero_point
from jaxquant.ops._recurrent.gates import activation_tables
from jaxquant.ops._recurrent.lstm import QLSTM, cell_format, gate_factors, input_sums

LSTM_STEPS = Primitive("jaxquant_lstm")


@LSTM_STEPS.def_abstract_eval
def _outputs(sums: Any, *_: Any, units: int, qtype: Any, numbers: Any) -> Any:
    return sums.update(shape=(*sums.shape[:-1], units), dtype=qtype.dtype)


def can_be_planned(lstm: QLSTM) -> bool:
    """Returns whether the native operator supports all the options of this LSTM."""
    return lstm.peephole is None and lstm.norm_weights is None and lstm.projection is None


def planned_lstm(lstm: QLSTM, xs: QArray, interpolates: bool = False) -> QArray:
    """Returns the output of each time step, starting from a state of zeros.

    The equation's operands are the input's sums (..., steps, gates * units); the recurrent weights;
    the multipliers and shifts of the input's sums and of the recurrent ones; the multiplier, shift
    and zero point that give the output, and the zero point that it is then read with; and the
    tables of the activations.
    """
    of_input, of_state, of_hidden = gate_factors(lstm, interpolates)
    cell_point, cell_clip = cell_format(lstm)
    zero_points = [nearest_zero_point(p.zero_point, p.qtype) for p in (lstm.hidden, lstm.output)]
    codes: jax.Array = LSTM_STEPS.bind(
        input_sums(lstm, xs),
        lstm.recurrent_weights.values,
        jnp.stack([*of_input, *of_state]),
        jnp.stack([x.reshape(()) for x in (*of_hidden, *zero_points)]),
        jnp.asarray(np.stack(activation_tables(cell_point, interpolates)), np.int16),
        units=lstm.bias.shape[-1],
        qtype=lstm.hidden.qtype,
        numbers=(cell_point, cell_clip, int(interpolates)),
    )
    return QArray(codes, lstm.output)
