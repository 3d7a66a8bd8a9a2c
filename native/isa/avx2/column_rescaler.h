// AVX2 rescales a column's sums as the specification does, a vector at a time.
#pragma once

#include "isa/portable/column_rescaler.h"
