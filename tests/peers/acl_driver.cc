// Arm Compute Library behind a C interface, for test_arm_compute_library.py. `.ci/arm` builds it.
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <memory>

#include "arm_compute/runtime/NEON/NEFunctions.h"
#include "arm_compute/runtime/NEON/NEScheduler.h"
#include "arm_compute/runtime/Tensor.h"

using namespace arm_compute;

// The sizes are innermost first. An array with no data is absent.
struct Operand {
  char* data;
  const char* type;
  int rank, sizes[4];
  float scale;
  int zero_point;
};

namespace {

using Function = std::unique_ptr<IFunction>;

template <class Kind, class... Arguments>
Function make(Arguments&&... arguments) {
  auto function = std::make_unique<Kind>();
  function->configure(arguments...);
  return function;
}

Function make_lstm(Tensor** t, const double* o) {
  // Per gate from index 1, 5, 9 and 13: input weights, recurrent weights, bias, normalization.
  LSTMParams<ITensor> options;
  if (t[1]) options.set_cifg_params(t[1], t[5], t[17], t[9]);
  if (t[18]) options.set_peephole_params(t[18], t[19]);
  if (t[14]) options.set_layer_normalization_params(t[13], t[14], t[15], t[16]);
  if (t[20]) options.set_projection_params(t[20], t[21]);
  options.set_matmul_scale_params(o[0], o[1], o[2], o[3]).set_hidden_state_params(o[4], o[5]);
  return make<NEQLSTMLayer>(t[0], t[2], t[3], t[4], t[6], t[7], t[8], t[10], t[11], t[12], t[22],
                            t[23], t[24], t[25], t[26], options);
}

Function configure(const std::string& name, Tensor** t, const double* o) {
  const auto saturate = ConvertPolicy::SATURATE;
  const auto activation = [&] {
    return ActivationLayerInfo(static_cast<ActivationLayerInfo::ActivationFunction>(o[0]), o[1],
                               o[2]);
  };
  if (name == "output_stage") {
    GEMMLowpOutputStageInfo stage;
    stage.type = GEMMLowpOutputStageType::QUANTIZE_DOWN_FIXEDPOINT;
    stage.gemmlowp_multiplier = o[0];
    stage.gemmlowp_shift = o[1];
    stage.gemmlowp_offset = o[2];
    stage.gemmlowp_min_bound = o[3];
    stage.gemmlowp_max_bound = o[4];
    stage.output_data_type = t[2]->info()->data_type();
    return make<NEGEMMLowpOutputStage>(t[0], t[1], t[2], stage);
  }
  if (name == "matmul") return make<NEFullyConnectedLayer>(t[0], t[1], t[2], t[3]);
  if (name == "conv")
    return make<NEGEMMConvolutionLayer>(t[0], t[1], t[2], t[3], PadStrideInfo(1, 1, 1, 1));
  if (name == "depthwise")
    return make<NEDepthwiseConvolutionLayer>(t[0], t[1], t[2], t[3], PadStrideInfo(1, 1, 1, 1));
  if (name == "add") return make<NEArithmeticAddition>(t[0], t[1], t[2], saturate);
  if (name == "subtract") return make<NEArithmeticSubtraction>(t[0], t[1], t[2], saturate);
  if (name == "multiply")
    return make<NEPixelWiseMultiplication>(t[0], t[1], t[2], o[0], saturate,
                                           RoundingPolicy::TO_ZERO);
  if (name == "minimum") return make<NEElementwiseMin>(t[0], t[1], t[2]);
  if (name == "maximum") return make<NEElementwiseMax>(t[0], t[1], t[2]);
  if (name == "squared_difference") return make<NEElementwiseSquaredDiff>(t[0], t[1], t[2]);
  if (name == "prelu") return make<NEPReluLayer>(t[0], t[1], t[2]);
  if (name == "compare")
    return make<NEElementwiseComparison>(t[0], t[1], t[2], static_cast<ComparisonOperation>(o[0]));
  if (name == "activation") return make<NEActivationLayer>(t[0], t[1], activation());
  if (name == "softmax") return make<NESoftmaxLayer>(t[0], t[1], o[0]);
  if (name == "log_softmax") return make<NELogSoftmaxLayer>(t[0], t[1], o[0]);
  if (name == "pool") {
    return make<NEPoolingLayer>(
        t[0], t[1],
        PoolingLayerInfo(o[0] ? PoolingType::AVG : PoolingType::MAX, 3, DataLayout::NHWC,
                         PadStrideInfo(2, 2, 1, 1), o[1]));
  }
  if (name == "reduce")
    return make<NEReductionOperation>(t[0], t[1], o[0], static_cast<ReductionOperation>(o[1]));
  if (name == "resize") {
    return make<NEScale>(
        t[0], t[1],
        ScaleKernelInfo(
            o[0] ? InterpolationPolicy::BILINEAR : InterpolationPolicy::NEAREST_NEIGHBOR,
            BorderMode::REPLICATE, PixelValue(),
            o[2] ? SamplingPolicy::CENTER : SamplingPolicy::TOP_LEFT, false, o[1]));
  }
  if (name == "concatenate")
    return make<NEConcatenateLayer>(std::vector<const ITensor*>{t[0], t[1]}, t[2], o[0]);
  if (name == "pad") {
    const PixelValue zero(0, t[0]->info()->data_type(), t[0]->info()->quantization_info());
    return make<NEPadLayer>(t[0], t[1], PaddingList{{1, 2}, {1, 2}}, zero);
  }
  if (name == "flip") return make<NEReverse>(t[0], t[2], t[1]);
  if (name == "transpose") return make<NEPermute>(t[0], t[1], PermutationVector(2, 0, 1));
  if (name == "reshape") return make<NEReshapeLayer>(t[0], t[1]);
  if (name == "slice")
    return make<NEStridedSlice>(t[0], t[1], Coordinates(1, 2), Coordinates(9, 7), BiStrides(3, 2));
  return name == "lstm" ? make_lstm(t, o) : throw std::invalid_argument("no such function");
}

// Row by row, since ACL may pad them.
void copy(const Operand& array, Tensor& tensor, bool inwards) {
  const int* sizes = array.sizes;
  const size_t row_bytes = sizes[0] * tensor.info()->element_size();
  for (int row = 0; row < sizes[1] * sizes[2] * sizes[3]; ++row) {
    void* theirs = tensor.ptr_to_element(
        {0, row % sizes[1], row / sizes[1] % sizes[2], row / sizes[1] / sizes[2]});
    void* ours = array.data + row * row_bytes;
    std::memcpy(inwards ? theirs : ours, inwards ? ours : theirs, row_bytes);
  }
}

}  // namespace

// Runs a function on NHWC arrays, of which the last `results` are written. Returns 0 if ACL did.
extern "C" int acl_run(const char* name, const Operand* arrays, int count, int results,
                       const double* options) try {
  const std::map<std::string, DataType> types = {
      {"QASYMM8", DataType::QASYMM8}, {"QASYMM8_SIGNED", DataType::QASYMM8_SIGNED},
      {"QSYMM8", DataType::QSYMM8},   {"QSYMM16", DataType::QSYMM16},
      {"int32", DataType::S32},       {"uint32", DataType::U32},
      {"uint8", DataType::U8}};
  NEScheduler::get().set_num_threads(1);
  std::vector<Tensor> tensors(count);
  std::vector<Tensor*> present(count);
  for (int i = 0; i < count; ++i) {
    if (!arrays[i].data) continue;
    TensorShape shape;
    for (int axis = 0; axis < arrays[i].rank; ++axis) shape.set(axis, arrays[i].sizes[axis]);
    TensorInfo info(shape, 1, types.at(arrays[i].type),
                    QuantizationInfo(arrays[i].scale, arrays[i].zero_point));
    if (arrays[0].rank == 4) info.set_data_layout(DataLayout::NHWC);
    tensors[i].allocator()->init(info);
    present[i] = &tensors[i];
  }
  const Function function = configure(name, present.data(), options);
  for (int i = 0; i < count; ++i) {
    if (present[i]) tensors[i].allocator()->allocate(), copy(arrays[i], tensors[i], true);
  }
  function->run();
  for (int i = count - results; i < count; ++i) copy(arrays[i], tensors[i], false);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
