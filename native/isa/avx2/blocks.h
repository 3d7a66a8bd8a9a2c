// The kernels for weights in blocks (see portable/blocks.h) for AVX2.
#pragma once

#include "isa/x86/blocks_widening.h"
