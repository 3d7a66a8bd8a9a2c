// Adds the products of the rows' outliers to their totals, block by block as multiply.cc does.
// Outliers are few, so each reads only its own depth of the weights.
#include "kernels/blocks/parameters.h"

namespace jq::JQ_ISA {
namespace {

template <Codes kCodes, int kVectors>
void add_to_columns(const Outlier* outlier, const Blocks blocks, const WeightStrip strip, int panel,
                    float* totals) {
  const ParameterPlaces places(strip, panel * kPanelColumns);
  const OctetLines<kCodes> start = {
      strip.panels + panel * strip.panel_bytes, strip.panel_bytes, {blocks.table, 0}};
  const uint32_t offset = blocks.has_offsets ? 0 : offset_of(kCodes, 0);
  while (outlier->code != 0) {
    U32 sums[kVectors] = {};
    uint32_t sum_of_codes = 0;
    const Outlier& first = *outlier;
    do {
      const uint32_t place = outlier->place;
      OctetLines<kCodes> lines = start;
      lines.skip(first.block * blocks.octets + place / kOctet);
      const int quad = place / kQuad % (2 * lines.kOctets), shift = 24 - place % kQuad * 8;
      const auto code = static_cast<uint32_t>(int32_t{outlier->code});
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i)
        sums[i] +=
            bit_cast<U32>(bit_cast<I32>(lines.template quads<0>(i, quad) << shift) >> 24) * code;
      sum_of_codes += code;
    } while (!outlier++->ends_block);
    F32 scales[kVectors], offsets[kVectors] = {};
    load_parameters<false>(scales, strip, blocks, places, first.block);
    if (blocks.has_offsets) load_parameters<true>(offsets, strip, blocks, places, first.block);
    const float real_sum = static_cast<int32_t>(sum_of_codes) * first.scale;
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      U32 sum = sums[i] - offset * sum_of_codes;
      if (has_zero_points(strip))
        sum -= bit_cast<U32>(load_zero_point(strip, places.of(i, first.block))) * sum_of_codes;
      F32 term = to_float(bit_cast<I32>(sum)) * (scales[i] * first.scale);
      if (blocks.has_offsets) term += offsets[i] * real_sum;
      float* total = totals + first.row * kBlockColumns + panel * kPanelColumns + i * kLanes;
      store_as(total, load(total) + term);
    }
  }
}

template <Codes kCodes>
void add_as(const Outlier* outliers, const Blocks& blocks, const WeightStrip& strip,
            float* totals) {
  constexpr int kStripPanels = kBlockColumns / kPanelColumns;
  const int panels = (strip.columns + kPanelColumns - 1) / kPanelColumns;
  if constexpr (kLanes > 1) {
    if (panels == kStripPanels)
      return add_to_columns<kCodes, kStripPanels * kPanelVectors>(outliers, blocks, strip, 0,
                                                                  totals);
  }
  for (int panel = 0; panel < panels; ++panel)
    add_to_columns<kCodes, kPanelVectors>(outliers, blocks, strip, panel, totals);
}

}  // namespace

void add_outliers(const Outlier* outliers, const Blocks& blocks, const WeightStrip& strip,
                  float* totals) {
  (is_table(blocks.codes) ? add_as<Codes::kTable>
   : blocks.bits == 4     ? add_as<Codes::kFourBits>
   : blocks.bits == 6     ? add_as<Codes::kSixBits>
                          : add_as<Codes::kBytes>)(outliers, blocks, strip, totals);
}

}  // namespace jq::JQ_ISA
