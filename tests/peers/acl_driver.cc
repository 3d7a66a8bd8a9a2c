// Arm Compute Library behind a C interface, for test_arm_compute_library.py. `.ci/arm` builds it.
#include <cstring>

#include "arm_compute/runtime/NEON/functions/NEGEMMLowpOutputStage.h"
#include "arm_compute/runtime/Tensor.h"

using namespace arm_compute;

// `acc` is rows x columns, and `bias` has an entry per column. The result has `bits` bits.
extern "C" void acl_output_stage(const int32_t* acc, const int32_t* bias, void* result, int rows,
                                 int columns, int bits, bool is_signed, int multiplier, int shift,
                                 int zero_point, int min, int max) {
  GEMMLowpOutputStageInfo stage;
  stage.type = GEMMLowpOutputStageType::QUANTIZE_DOWN_FIXEDPOINT;
  stage.gemmlowp_multiplier = multiplier;
  stage.gemmlowp_shift = shift;
  stage.gemmlowp_offset = zero_point;
  stage.gemmlowp_min_bound = min;
  stage.gemmlowp_max_bound = max;
  stage.output_data_type = bits == 16  ? DataType::QSYMM16
                           : is_signed ? DataType::QASYMM8_SIGNED
                                       : DataType::QASYMM8;

  Tensor input, biases, output;
  input.allocator()->init(TensorInfo(TensorShape(columns, rows), 1, DataType::S32));
  biases.allocator()->init(TensorInfo(TensorShape(columns), 1, DataType::S32));
  output.allocator()->init(TensorInfo(TensorShape(columns, rows), 1, stage.output_data_type));
  NEGEMMLowpOutputStage function;
  function.configure(&input, &biases, &output, stage);
  for (Tensor* tensor : {&input, &biases, &output}) tensor->allocator()->allocate();

  // Rows are copied one by one, since ACL may pad them.
  std::memcpy(biases.ptr_to_element({0}), bias, columns * sizeof *bias);
  for (int row = 0; row < rows; ++row) {
    std::memcpy(input.ptr_to_element({0, row}), acc + row * columns, columns * sizeof *acc);
  }
  function.run();
  const int row_bytes = columns * bits / 8;
  for (int row = 0; row < rows; ++row) {
    std::memcpy(static_cast<char*>(result) + row * row_bytes, output.ptr_to_element({0, row}),
                row_bytes);
  }
}
