// What the stages of the fused kernels share: their windows, and the way from sums to bytes.
#pragma once

#include "operators/product/fused_columns.h"
#include "plan/constants.h"
#include "plan/stage.h"

namespace jq {

class FusedStage : public Stage {
 public:
  // Margins must not dwarf their image.
  static bool has_room_for_margins(const Windows& windows) {
    const auto padded = [](WindowAxis axis) {
      return 1.0 * axis.padding + axis.size + axis.behind();
    };
    const double area = padded(windows.height) * padded(windows.width);
    return area <= 16.0 * windows.height.size * windows.width.size + 1024;
  }

 protected:
  FusedStage(Kind kind, const Step& step, const ProductPlan& plan)
      : Stage(kind, step.result),
        windows_(plan.windows),
        memory_(FusedColumns::memory_size(columns)),
        columns_(memory_.data(), columns) {
    needs.is_signed = plan.fused->signed_codes;
    if (!windows_.height.is_pointwise() || !windows_.width.is_pointwise()) needs.windows = windows_;
    needs.padding_code = padding_code(plan);
    weight_bytes = plan.depth * columns;
  }

  void prepare_storing(const std::optional<ByteMap>& table) {
    ByteStage& stage = columns_.stage;
    const uint8_t to_code = stage.flip;
    stage.flip = table ? 0 : to_code ^ output.flip;
    if (!table) return;
    for (int i = 0; i < kByteValues; ++i) table_[i] = (*table)[i ^ to_code] ^ output.flip;
    stage.table = table_.data();
  }

  // Takes the packed weights of any plan that has the same kernel and `sizes`, or else packs them.
  void share_weights(const Value& given, const void* kernel, std::vector<int64_t> sizes,
                     int64_t bytes, const std::function<void(uint8_t*)>& pack) {
    sizes.insert(sizes.end(), {reinterpret_cast<intptr_t>(kernel), columns});
    weights_ = arranged_constant(given.digest, sizes, bytes, pack);
  }

  const Windows windows_;
  SharedBytes weights_;
  AlignedBytes memory_;
  FusedColumns columns_;

 private:
  alignas(kCacheLine) ByteMap table_;
};

}  // namespace jq
