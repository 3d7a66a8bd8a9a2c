// A register of 16-bit integers (see portable/words.h) for AVX2.
#pragma once

#include "isa/x86/words.h"
