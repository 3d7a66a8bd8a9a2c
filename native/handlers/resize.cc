// The handler of bilinear resizing.
#include <cstring>

#include "handlers/registry.h"
#include "runtime/dispatch.h"
#include "runtime/parallel_for.h"
#include "runtime/scratch.h"

namespace jq {
namespace {

const Blend* checked_blends(const Buffer& buffer, int64_t count, int64_t size) {
  require(static_cast<int64_t>(typed(buffer, kInt, "a blend").element_count()) == 3 * count,
          "the blends do not match the result");
  const auto* blends = static_cast<const Blend*>(buffer.untyped_data());
  require(std::all_of(blends, blends + count,
                      [=](Blend blend) {
                        return std::min({blend.first, blend.second, blend.weight}) >= 0 &&
                               std::max(blend.first, blend.second) < size &&
                               blend.weight <= 1 << kBlendBits;
                      }),
          "a blend is out of range");
  return blends;
}

ffi::Error resize(ffi::ThreadPool pool, std::string_view backend, std::string_view rounding,
                  Buffer images, Buffer row_blends, Buffer column_blends, Result result) {
  return reporting_errors("resize", [&] {
    const Type type = type_of(images);
    const ResizeKernel* kernel = dispatch(backend).kernels.resize(type, parse_rounding(rounding));
    require(kernel != nullptr, "no kernel takes these dtypes with this rounding");
    const auto from = images.dimensions(), to = typed(*result, type, "the result").dimensions();
    const size_t rank = from.size();
    require(rank >= 3 && to.size() == rank && from.back() == to.back() &&
                std::equal(to.begin(), to.end() - 3, from.begin()),
            "the result does not match the images");
    if (result->element_count() == 0) return;
    const int64_t height = to[rank - 3], width = to[rank - 2], channels = to.back(),
                  size = width * channels;
    const Blend* rows = checked_blends(row_blends, height, from[rank - 3]);
    const Blend* columns = checked_blends(column_blends, width, from[rank - 2]);

    advise_huge_pages(*result);
    const int64_t threads = threads_for(pool, result->element_count() * 0.75);
    parallel_work(pool, threads, result->element_count() / size, [&](Claims& claims) {
      // The last two lines that were blended along the width, by the parity of their number.
      const int64_t bytes = (size + kMaxStep) * sizeof(int32_t);
      const auto kept = scratch(bytes, bytes);
      for (uint8_t* line : kept)
        std::memset(line + size * sizeof(int32_t), 0, kMaxStep * sizeof(int32_t));
      int64_t numbers[] = {-1, -1};
      const auto blended = [&](int64_t number, int slot) {
        auto* line = reinterpret_cast<int32_t*>(kept[slot]);
        if (std::exchange(numbers[slot], number) != number) {
          kernel->along_width(static_cast<const uint8_t*>(images.untyped_data()) +
                                  number * from[rank - 2] * channels,
                              columns, width, channels, line);
        }
        return line;
      };
      claims.for_each([&](int64_t line) {
        const Blend blend = rows[line % height];
        const int64_t top = line / height * from[rank - 3];
        const int slot = blend.first % 2;
        const int32_t* first = blended(top + blend.first, slot);
        const int32_t* second =
            blend.second == blend.first ? first : blended(top + blend.second, 1 - slot);
        kernel->along_height(first, second, blend.weight, size,
                             static_cast<uint8_t*>(result->untyped_data()) + line * size);
      });
    });
  });
}

JQ_REGISTER_TARGET(jaxquant_resize_v1, resize,
                   with_buffers<3, 1>(bind_call().Attr<std::string_view>("rounding")));

}  // namespace
}  // namespace jq
