// Adds every step of a product to a tile of sums, over the vocabulary of portable/fused.h.
#pragma once

namespace jq::JQ_ISA {

// An input that was staged is given by its end, and has no offsets.
template <int kRows, int kVectors>
JQ_INLINE void add_steps(I32 (&sums)[kRows][kVectors], const uint8_t* const (&inputs)[kRows],
                         const int64_t* offsets, int64_t steps, const uint8_t* weights) {
  constexpr int kVectorBytes = kLanes * kStepDepth * sizeof(StepWeight);
  int64_t step = -steps;  // Counting up to zero saves an instruction.
  do {
    const int64_t at =
        kStagedCodeBytes ? step * kStepDepth * kStagedCodeBytes : offsets[steps + step];
    StepWeights factors[kVectors];
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) factors[i] = load_step_weights(weights + i * kVectorBytes);
    JQ_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const StepCodes codes = load_step_codes(inputs[row] + at);
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i) add_step(sums[row][i], codes, factors[i]);
    }
    weights += kVectors * kVectorBytes;
  } while (++step != 0);
}

}  // namespace jq::JQ_ISA
