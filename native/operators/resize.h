// Resizes images of bytes bilinearly, by given blends of their rows and columns.
#pragma once

#include <cstring>

#include "runtime/executor.h"
#include "runtime/window.h"

namespace jq {

struct ResizePlan {
  const ResizeKernel* kernel;
  int64_t input_height, input_width, height, width, channels;
  const Blend *rows, *columns;
  Job job = {};
  // Scratch keeps the last two lines that were blended along the width, by their numbers' parity.
  int64_t kept[2] = {};

  void run(Executor& executor, const void* images, void* result) const {
    const int64_t size = width * channels;
    job.run(executor, [&](Claims& claims, uint8_t* scratch) {
      for (const int64_t at : kept) {
        std::memset(scratch + at + size * sizeof(int32_t), 0, kMaxStep * sizeof(int32_t));
      }
      int64_t numbers[] = {-1, -1};
      const auto blended = [&](int64_t number, int slot) {
        auto* line = reinterpret_cast<int32_t*>(scratch + kept[slot]);
        if (std::exchange(numbers[slot], number) != number) {
          const auto* from = static_cast<const uint8_t*>(images) + number * input_width * channels;
          kernel->along_width(from, columns, width, channels, line);
        }
        return line;
      };
      claims.for_each([&](int64_t line) {
        const auto [upper, lower, weight] = rows[line % height];
        const int64_t top = line / height * input_height;
        const int32_t* first = blended(top + upper, upper % 2);
        const int32_t* second = lower == upper ? first : blended(top + lower, 1 - upper % 2);
        kernel->along_height(first, second, weight, size,
                             static_cast<uint8_t*>(result) + line * size);
      });
    });
  }
};

inline const Blend* checked_blends(Tensor given, int64_t count, int64_t size) {
  require(given.size() == 3 * count, "the blends do not match the result");
  const auto* blends = static_cast<const Blend*>(given.data);
  for (const auto [first, second, weight] : Span<Blend>{blends, static_cast<size_t>(count)}) {
    const bool fits = std::max(first, second) < size && weight <= 1 << kBlendBits;
    require(fits && std::min({first, second, weight}) >= 0, "a blend is out of range");
  }
  return blends;
}

inline ResizePlan prepare_resize(const Kernels& kernels, int64_t threads, Spec images,
                                 Tensor row_blends, Tensor column_blends, Spec result,
                                 Rounding rounding) {
  constexpr double kCyclesPerResult = 0.75;  // This covers both blends and the rounding.
  const ResizeKernel* kernel = required(kernels.resize(images.type, rounding));
  require_type(result, images.type, "the result");
  require_same_images(images, result);
  require_elements(result);
  const Shape from = images.shape.after(images.shape.count - 3),
              to = result.shape.after(result.shape.count - 3);
  ResizePlan plan = {kernel,
                     from[0],
                     from[1],
                     to[0],
                     to[1],
                     to[2],
                     checked_blends(row_blends, to[0], from[0]),
                     checked_blends(column_blends, to[1], from[1])};
  const int64_t line_size = plan.width * plan.channels;
  plan.job.count = result.size() / line_size;
  plan.job.choose_threads(threads, result.size() * kCyclesPerResult);
  for (int64_t& at : plan.kept) at = plan.job.reserve((line_size + kMaxStep) * sizeof(int32_t));
  return plan;
}

}  // namespace jq
