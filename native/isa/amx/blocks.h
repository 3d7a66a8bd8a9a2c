// The kernels for weights in blocks (see portable/blocks.h) for AMX, whose tiles are deeper than a
// block: it takes those of VNNI.
#pragma once

#include "isa/x86/blocks_vnni.h"
