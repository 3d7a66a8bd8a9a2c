// The kernels for weights in blocks (see portable/blocks.h) for AVX-512 VNNI.
#pragma once

#include "isa/x86/blocks_vnni.h"
