// Adds the products of the rows' outliers to their totals, block by block as multiply.cc does.
// Outliers are few, so each reads only its own depth of the weights.
#include "kernels/blocks/parameters.h"

namespace jq::JQ_ISA {
namespace {

template <int kBits, int kVectors>
void add_to_columns(const Outlier* outlier, const Blocks blocks, const WeightStrip strip, int panel,
                    float* totals) {
  const ParameterPlaces places = {panel * blocks.count * kPanelColumns,
                                  blocks.count * kPanelColumns};
  while (outlier->code != 0) {
    U32 sums[kVectors] = {};
    uint32_t sum_of_codes = 0;
    const Outlier& first = *outlier;
    do {
      const int64_t octet = first.block * blocks.octets + outlier->place / kOctet;
      const OctetLines<kBits> lines = {
          strip.panels + panel * strip.panel_bytes + octet * OctetLines<kBits>::kBytes,
          strip.panel_bytes};
      const int half = outlier->place / kQuad % 2, shift = outlier->place % kQuad * 8;
      const auto code = static_cast<uint32_t>(int32_t{outlier->code});
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        if constexpr (kBits == 4) {
          sums[i] += (lines.load(i) >> (shift + 4 * half) & 15) * code;
        } else {
          sums[i] += bit_cast<U32>(bit_cast<I32>(lines.load(i, half) << (24 - shift)) >> 24) * code;
        }
      }
      sum_of_codes += code;
    } while (!outlier++->ends_block);
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const int64_t at = places.of(i, first.block);
      U32 sum = sums[i] - (kBits == 4 ? kNibbleOffset : 0) * sum_of_codes;
      if (has_zero_points(strip)) sum -= bit_cast<U32>(load_zero_point(strip, at)) * sum_of_codes;
      float* total = totals + first.row * kBlockColumns + panel * kPanelColumns + i * kLanes;
      store_as(total,
               load(total) + to_float(bit_cast<I32>(sum)) * (load_scale(strip, at) * first.scale));
    }
  }
}

template <int kBits>
void add_as(const Outlier* outliers, const Blocks& blocks, const WeightStrip& strip,
            float* totals) {
  constexpr int kStripPanels = kBlockColumns / kPanelColumns;
  const int panels = (strip.columns + kPanelColumns - 1) / kPanelColumns;
  if constexpr (kLanes > 1) {
    if (panels == kStripPanels)
      return add_to_columns<kBits, kStripPanels * kPanelVectors>(outliers, blocks, strip, 0,
                                                                 totals);
  }
  for (int panel = 0; panel < panels; ++panel)
    add_to_columns<kBits, kPanelVectors>(outliers, blocks, strip, panel, totals);
}

}  // namespace

void add_outliers(const Outlier* outliers, const Blocks& blocks, const WeightStrip& strip,
                  float* totals) {
  (blocks.bits == 4 ? add_as<4> : add_as<8>)(outliers, blocks, strip, totals);
}

}  // namespace jq::JQ_ISA
