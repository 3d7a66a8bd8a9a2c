// A copy, a table, or a function of two tensors. The kernels take contiguous bytes, so those that
// lie otherwise pass through the stack, a piece at a time.
#pragma once

#include "plan/stage.h"

namespace jq {

class ElementwiseStage final : public Stage {
 public:
  ElementwiseStage(const Step& step, const Backend& backend)
      : Stage(step.runs("binary") ? kBinary
              : step.table        ? kTable
                                  : kCopy,
              step.result),
        backend_(backend) {
    constexpr double kCyclesPerByte[] = {0.6, 0.15, 0.06};  // of each kind, in their order
    cycles = step.result.size() * kCyclesPerByte[kind - kBinary];
    pixel_step = pixel_unit = divide_up(kCacheLine, columns);
    if (kind == kBinary) binary_.emplace(step.with_call(backend, 1, prepare_binary));
  }

  void compute(const Addresses& at, Range some, Range, uint8_t*) const override {
    if (!binary_ && !table_) {
      return copy(inputs[0], at.inputs[0], some.begin, output, at.output, some.begin, some.size(),
                  columns);
    }
    const int64_t step = std::max<int64_t>(1, kPiece / columns);
    for (int64_t first = some.begin; first < some.end; first += step) {
      for (int64_t column = 0; column < columns; column += kPiece) {
        compute_piece(at, first, std::min(step, some.end - first), column);
      }
    }
  }

 private:
  static constexpr int64_t kPiece = 4096;

  void prepare(const std::optional<ByteMap>& table) override {
    if (!(table_ = table)) return;
    // A table takes over the flips next to it.
    const uint8_t input_flip = binary_ ? 0 : std::exchange(inputs[0].flip, 0);
    for (int i = 0; i < kByteValues; ++i) (*table_)[i] = (*table)[i ^ input_flip] ^ output.flip;
    output.flip = 0;
  }

  void compute_piece(const Addresses& at, int64_t first, int64_t count, int64_t column) const {
    const int64_t width = std::min(kPiece, columns - column);
    const View packed = {-1, 0, width, INT64_MAX, 1, width};
    // Gives the offset of the piece if the kernels can use it where it lies.
    const auto in_place = [&](const View& view) -> std::optional<int64_t> {
      const Cursor cursor(view, first);
      if (view.flip || count > cursor.run() || (count > 1 && view.pixel != width)) return {};
      return cursor.offset() + column;
    };
    alignas(kCacheLine) uint8_t spare[kMaxInputs + 1][kPiece];
    const uint8_t* from[kMaxInputs] = {spare[0], spare[1]};
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (const auto offset = in_place(inputs[i])) {
        from[i] = at.inputs[i] + *offset;
      } else {
        copy(inputs[i], at.inputs[i] + column, first, packed, spare[i], 0, count, width);
      }
    }
    const auto offset = in_place(output);
    uint8_t* to = offset ? at.output + *offset : spare[kMaxInputs];
    if (binary_) binary_->run_range(0, count * width, {{from[0], from[1]}, to});
    if (table_) backend_.kernels.look_up(table_->data(), binary_ ? to : from[0], to, count * width);
    if (!offset) copy(packed, to, 0, output, at.output + column, first, count, width);
  }

  void copy(const View& from, const uint8_t* from_buffer, int64_t from_pixel, const View& to,
            uint8_t* to_buffer, int64_t to_pixel, int64_t count, int64_t width) const {
    const bool are_packed = from.pixel == width && to.pixel == width;
    Cursor source(from, from_pixel), target(to, to_pixel);
    for (int64_t run; count > 0; count -= run) {
      run = std::min({count, source.run(), target.run()});
      backend_.fused.copy_rows({from_buffer + source.offset(), to_buffer + target.offset(),
                                from.pixel, to.pixel, are_packed ? 1 : run,
                                are_packed ? run * width : width,
                                static_cast<uint8_t>(from.flip ^ to.flip)});
      source.advance(run), target.advance(run);
    }
  }

  const Backend& backend_;
  std::optional<ElementwisePlan> binary_;  // With one set of parameters, it borrows nothing.
  std::optional<ByteMap> table_;
};

}  // namespace jq
