"""The names of the rounding modes. docs/numerics.md defines them."""

FLOAT_MODES = ("half_even", "half_away", "toward_zero")
FIXED_POINT_MODES = ("double", "double_up", "single")
MODES = FLOAT_MODES + FIXED_POINT_MODES
FLOAT64 = "float64"
PRODUCT_MODES = (*MODES, FLOAT64)
STOCHASTIC = "stochastic"
