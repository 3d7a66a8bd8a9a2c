// Decodes packed weights to bfloat16, for products with so many rows that XLA's own is faster.
#include "cuda/products/expand.cuh"

namespace jq::cuda {
namespace {

constexpr int kWarps = 4;

struct Decoding {
  BlockMatrices matrices;
  Blocks blocks;
  int panels, octets, steps;
  uint4* output;
};

// Each warp takes one step of a strip, and turns it in shared memory so that it stores whole lines.
template <class Weights>
__global__ void __launch_bounds__(kWarps* kWarp)
    decode_steps(const __grid_constant__ Decoding call) {
  __shared__ __align__(128) uint8_t turned[kWarps][kStripColumns * kStepBytes];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const unsigned index = blockIdx.x * kWarps + warp, strip = index / call.steps,
                 step = index % call.steps;
  const int panel = 2 * strip, columns = min(2, call.panels - panel) * kPanelColumns;
  if (columns <= 0) return;
  const Weights weights(call.matrices, call.blocks, panel, columns == kPanelColumns);
  const auto place = [&](int column, int octet) {
    return reinterpret_cast<uint4*>(turned[warp] + column * kStepBytes +
                                    octet_at(octet, column / 4));
  };
  const uint32_t stage = shared_address(turned[warp]);
  weights.copy(step, stage), end_copy_group(), wait_for_copy_groups<0>();
  __syncwarp();
  const auto loaded = weights.read(stage);
  __syncwarp();
  weights.expand(loaded, [&](int octet, const uint32_t (&pairs)[4][4]) {
    JQ_UNROLL
    for (int i = 0; i < 4; ++i)
      *place(lane / 4 * 4 + i, lane % 4 * kLaneOctets + octet) = {pairs[i][0], pairs[i][1],
                                                                  pairs[i][2], pairs[i][3]};
  });
  __syncwarp();
  const int octet = step * kStepOctets + lane % kStepOctets;
  JQ_UNROLL
  for (int i = 0; i < kStripColumns; i += 2) {
    const int column = i + lane / kStepOctets;
    if (column < columns && octet < call.octets)
      call.output[(int64_t{panel} * kPanelColumns + column) * call.octets + octet] =
          *place(column, lane % kStepOctets);
  }
}

}  // namespace

void decode_panels(const BlockMatrices& matrices, const Blocks& blocks, int panels, void* output,
                   cudaStream_t stream) {
  const int octets = blocks.count * blocks.octets, steps = divide_up(octets, kStepOctets);
  const auto kernel = with_expander(blocks, matrices.scale_type == Type::kUint16, [](auto* kind) {
    return decode_steps<std::remove_pointer_t<decltype(kind)>>;
  });
  kernel<<<divide_up(divide_up(panels, 2) * steps, kWarps), kWarps * kWarp, 0, stream>>>(
      {matrices, blocks, panels, octets, steps, static_cast<uint4*>(output)});
}

}  // namespace jq::cuda
