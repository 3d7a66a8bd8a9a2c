#include "kernels/attention/api.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {

extern const AttentionKernels kAttentionKernels;

extern constexpr Kernels kKernels = [] {
  Kernels table{};
  table.quantize = select_quantize;
  table.dequantize = select_dequantize;
  table.requantize = select_requantize;
  table.output_stage = select_output_stage;
  table.fake_quantize = select_fake_quantize;
  table.fake_quantize_gradient = select_fake_quantize_gradient;
  table.extent = select_extent;
  table.params_for_extent = params_for_extent;
  table.look_up = look_up;
  table.wide_look_up = wide_look_up;
  table.wide_finish = select_wide_finish;
  table.finish = select_finish;
  table.quick_finish = select_quick_finish;
  table.binary = select_binary;
  table.pool = pool;
  table.sum_columns = sum_columns;
  table.round_sums = select_round_sums;
  table.softmax = select_softmax;
  table.wide_softmax = wide_softmax;
  table.normalize = normalize_row;
  table.masked_softmax = masked_softmax;
  table.resize = select_resize;
  table.lstm_gates = lstm_gates;
  table.attention = &kAttentionKernels;
  return table;
}();

}  // namespace jq::JQ_ISA
