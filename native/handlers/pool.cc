// Handlers that sum bytes or take their maxima: over windows, and along an axis.
#include "handlers/registry.h"
#include "runtime/dispatch.h"
#include "runtime/grid.h"
#include "runtime/parallel_for.h"
#include "runtime/pixel_table.h"
#include "runtime/scratch.h"

namespace jq {
namespace {

// The most bytes whose sum is sure to fit in an int32.
constexpr int64_t kMaxSummands = 1 << 23;

// Int32 results are sums, to which padding adds nothing. Results of the images' dtype are maxima.
ffi::Error pool(ffi::ThreadPool pool, std::string_view backend, Sizes window, Sizes strides,
                Sizes dilation, Sizes padding, Buffer images, Result result) {
  return reporting_errors("pool", [&] {
    const Kernels& kernels = dispatch(backend).kernels;
    const bool is_signed = is_signed_byte(images);
    const Combine how = type_of(*result) == kInt ? Combine::kSum : Combine::kMax;
    if (how == Combine::kMax) typed(*result, type_of(images), "the result");
    if (result->element_count() == 0) return;
    const Sizes shape = result->dimensions();
    const Windows windows(images, shape, {window, strides, dilation, padding});
    require(shape.back() == windows.channels &&
                std::equal(shape.begin(), shape.end() - 3, images.dimensions().begin()),
            "the result does not match the images");
    require(windows.taps() <= kMaxSummands, "the window is too large");

    const int64_t channels = windows.channels, item_size = ffi::ByteWidth(result->element_type());
    const std::vector<int32_t> fill(kBlockRows, how == Combine::kMax && is_signed ? INT8_MIN : 0);
    const int64_t threads = threads_for(pool, result->size_bytes() * (4 + windows.taps()) / 48.0);
    const PixelTable limits(windows, is_signed);
    const Grid grid(
        1, {static_cast<int64_t>(result->element_count()) / channels, limits.max_rows(), 1},
        {channels, limits.max_columns(), kBlockColumns}, threads);
    advise_huge_pages(*result);
    parallel_work(pool, threads, grid.count(), [&](Claims& claims) {
      PixelTable pixels = limits;
      pixels.use_memory(thread_memory(pixels.memory_size()));
      claims.for_each([&](int64_t index) {
        const Cell cell = grid[index];
        pixels.point_at(static_cast<const uint8_t*>(images.untyped_data()), cell.first_row,
                        cell.rows, cell.first_column, cell.columns, fill.data());
        for (int column = 0; column < cell.columns; column += kBlockColumns) {
          const int columns = std::min(kBlockColumns, cell.columns - column);
          pixels.for_each_run(column, columns, [&](int row, const WindowRun& run) {
            const int64_t first = (cell.first_row + row) * channels + cell.first_column + column;
            kernels.pool(run, how,
                         static_cast<uint8_t*>(result->untyped_data()) + first * item_size,
                         channels);
          });
        }
      });
    });
  });
}

// The result has size 1 on the axes that are summed, which must be neighbours.
ffi::Error sum(ffi::ThreadPool pool, std::string_view backend, Buffer codes, Result sums) {
  return reporting_errors("sum", [&] {
    const Kernels& kernels = dispatch(backend).kernels;
    const bool is_signed = is_signed_byte(codes);
    const Sizes shape = codes.dimensions();
    require_broadcasts(typed(*sums, kInt, "the result"), shape);
    if (sums->element_count() == 0) return;
    int64_t matrices = 1, rows = 1, width = 1;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const bool is_summed = sums->dimensions()[axis] != shape[axis];
      require(!is_summed || width == 1, "the summed axes are not neighbours");
      (is_summed ? rows : rows == 1 ? matrices : width) *= shape[axis];
    }
    require(rows > 0 && rows <= kMaxSummands, "too few or too many elements are summed");
    // The last strip takes what is left over, so that none is narrower than a panel.
    const int64_t strips = std::max<int64_t>(1, width / kTableSize), step = kTableSize;
    parallel_for_ranges(
        pool, matrices * strips, rows * width / strips / 2, [&](int64_t begin, int64_t end) {
          for (int64_t matrix = begin / strips, strip = begin % strips; begin < end; ++begin) {
            const int64_t column = strip * step;
            const bool is_last = ++strip == strips;
            kernels.sum_columns(
                static_cast<const uint8_t*>(codes.untyped_data()) + matrix * rows * width + column,
                is_signed, rows, width, is_last ? width - column : step,
                static_cast<int32_t*>(sums->untyped_data()) + matrix * width + column);
            if (is_last) strip = 0, ++matrix;
          }
        });
  });
}

JQ_REGISTER_TARGET(jaxquant_pool_v1, pool, with_buffers<1, 1>(with_window(bind_call())));
JQ_REGISTER_TARGET(jaxquant_sum_v1, sum, with_buffers<1, 1>(bind_call()));

}  // namespace
}  // namespace jq
