// Float rows times weights in blocks. One kernel quantizes the rows, and the next multiplies them.
#include "cuda/products/rows.cuh"

namespace jq::cuda {
namespace {

// The parameters of one block of some columns, as they lie in their panel.
struct PanelParameters {
  const uint8_t* scales;
  const int8_t* zero_points;
  Type scale_type;

  // Gives the scales of some columns, and what each adds to a sum for each unit of a row's sum.
  template <int kBits, int kCount>
  JQ_INLINE void load(int column, Vector<float, kCount>& scale,
                      Vector<int32_t, kCount>& offset) const {
    Vector<int8_t, kCount> stored = {};
    if (zero_points) stored = *reinterpret_cast<const decltype(stored)*>(zero_points + column);
    JQ_UNROLL
    for (int i = 0; i < kCount; ++i)
      offset.element[i] = -stored.element[i] - (kBits == 4 ? kNibbleOffset : 0);
    if (scale_type == Type::kFloat32) {
      scale = *reinterpret_cast<const Vector<float, kCount>*>(scales + column * sizeof(float));
      return;
    }
    const auto words =
        *reinterpret_cast<const Vector<uint16_t, kCount>*>(scales + column * sizeof(uint16_t));
    const bool is_joint = scale_type == Type::kUint16;
    JQ_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const uint32_t word = words.element[i];
      scale.element[i] =
          bit_cast<float>(is_joint ? word >> kJointZeroPointBits << kJointScaleShift : word << 16);
      if (is_joint) offset.element[i] -= word % (1 << kJointZeroPointBits) - kJointOffset;
    }
  }
};

JQ_INLINE float centred(uint32_t sum, uint32_t offset, int2 row) {
  return to_float(sum + offset * row.y);
}

// What a thread block multiplies.
struct Work {
  const BlockMatrices& matrices;
  int row, column, batch;
  int64_t panel;  // among those of all the matrices
  const int8_t* codes;
  const int2* row_blocks;

  JQ_INLINE int scale_bytes() const { return matrices.scale_type == Type::kFloat32 ? 4 : 2; }
  JQ_INLINE int panels_left() const {
    return (matrices.columns - column + kPanelColumns - 1) / kPanelColumns;
  }
  JQ_INLINE PanelParameters parameters(int own_panel, int block, int blocks) const {
    const int64_t at = ((panel + own_panel) * blocks + block) * kPanelColumns;
    return {matrices.scales + at * scale_bytes(),
            matrices.zero_points ? matrices.zero_points + at : nullptr, matrices.scale_type};
  }
};

// With several blocks, it scales the sums at the end of each, and adds them to float totals.
template <class Tile, int kBits, bool kHasBlocks>
class BlockSource {
 public:
  // A step that ends a block brings its parameters: the rows', and then for each panel its scales
  // and its zero points.
  static constexpr int kRowChunks = Tile::kRows * sizeof(int2) / kChunkBytes, kScaleChunks = 4;
  static constexpr int kPanelChunks = kScaleChunks + 1;
  static constexpr int kChunks = kRowChunks + Tile::kColumns / kPanelColumns * kPanelChunks;
  static constexpr int kStageBytes = kHasBlocks ? 2 * kChunks * kChunkBytes : 0;
  static_assert(kChunks <= Tile::kSliceThreads);

  JQ_INLINE BlockSource(const BlockProducts& call, const Work& work, int first_block,
                        int first_step, int end_step)
      : block_steps_(call.blocks.octets * kOctet / kStepDepth),
        scale_type_(work.matrices.scale_type),
        has_zero_points_(work.matrices.zero_points),
        to_(kept(row_chunk_at(Tile::copied_row(0), Tile::copied_chunk()))),
        codes_(kept(work.codes + first_step * kStepDepth + Tile::copied_chunk() * kChunkBytes)),
        steps_to_copy_(end_step - first_step),
        copied_left_(block_steps_),
        steps_left_(block_steps_) {
    JQ_UNROLL
    for (int i = 0; i < Tile::kRowsPerThread; ++i)
      offsets_[i] =
          kept(work.row + Tile::copied_row(i) < call.rows ? Tile::copied_row(i) * call.padded_depth
                                                          : kNoRow);
    if (kHasBlocks) find_parameters(call, work, first_block);
  }

  JQ_INLINE void start() const { wait_for_last_kernel(); }

  JQ_INLINE void copy(uint32_t stage) {
    const bool is_within = Tile::copied_chunk() / 2 < steps_to_copy_;
    JQ_UNROLL
    for (int i = 0; i < Tile::kRowsPerThread; ++i)
      copy_chunk(stage + to_ + i * Tile::kRowsAtOnce * kStageDepth, codes_ + offsets_[i],
                 is_within & (offsets_[i] != kNoRow));
    JQ_UNROLL
    for (int half = 0; kHasBlocks && half < 2; ++half) {
      if (--copied_left_ > 0) continue;
      constexpr int kOwnAt = TileLoop<Tile, kBits, BlockSource>::kOwnAt;
      copy_chunk(stage + kOwnAt + (half * kChunks + Tile::thread()) * kChunkBytes, parameters_,
                 (block_stride_ != 0) & (half < steps_to_copy_));
      parameters_ += block_stride_, copied_left_ = block_steps_;
    }
    codes_ += kStageDepth, steps_to_copy_ -= 2;
  }

  JQ_INLINE void look_at(uint32_t) const {}
  JQ_INLINE bool starts_block() const { return kHasBlocks && steps_left_ == block_steps_; }
  JQ_INLINE bool ends_block() { return kHasBlocks && --steps_left_ == 0; }

  JQ_INLINE void take(uint32_t own, int half, LaneSums<Tile, int32_t>& sums) {
    steps_left_ = block_steps_, own += half * kChunks * kChunkBytes;
    Vector<float, 2> scales[Tile::kPanels];
    Vector<int32_t, 2> offsets[Tile::kPanels];
    JQ_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const uint32_t at =
          own + (kRowChunks + (Tile::warp_panel() + panel) * kPanelChunks) * kChunkBytes;
      const int8_t* zero_points = &in_shared<int8_t>(at + kScaleChunks * kChunkBytes);
      PanelParameters{&in_shared<uint8_t>(at), has_zero_points_ ? zero_points : nullptr,
                      scale_type_}
          .load<kBits>(Tile::lane_column(), scales[panel], offsets[panel]);
    }
    JQ_UNROLL
    for (int octet = 0; octet < Tile::kOctets; ++octet) {
      const auto rows =
          in_shared<Vector<int2, 2>>(own + (Tile::lane_row() + 8 * octet) * sizeof(int2));
      JQ_UNROLL
      for (int i = 0; i < 4 * Tile::kPanels; ++i) {
        const int panel = i / 4, column = i / 2 % 2;
        const int2 row = rows.element[i % 2];
        float& total = totals.parts[panel][octet][i % 4];
        total = multiply_add(
            centred(sums.parts[panel][octet][i % 4], offsets[panel].element[column], row),
            bit_cast<float>(row.x) * scales[panel].element[column], total);
      }
    }
  }

  LaneSums<Tile, float> totals;

 private:
  static constexpr uint32_t kNoRow = ~0u;

  // A thread copies the same chunk of every block's parameters, or none.
  JQ_INLINE void find_parameters(const BlockProducts& call, const Work& work, int block) {
    const int chunk = Tile::thread();
    const int panel = (chunk - kRowChunks) / kPanelChunks,
              part = (chunk - kRowChunks) % kPanelChunks;
    const void* first = nullptr;
    if (chunk < kRowChunks) {
      first = work.row_blocks + int64_t{block} * call.padded_rows + 2 * chunk;
      if (work.row + 2 * chunk < call.rows) block_stride_ = call.padded_rows * sizeof(int2);
    } else if (chunk < kChunks && panel < work.panels_left()) {
      const PanelParameters found = work.parameters(panel, block, call.blocks.count);
      if (part < work.scale_bytes()) {
        first = found.scales + part * kChunkBytes,
        block_stride_ = kPanelColumns * work.scale_bytes();
      } else if (part == kScaleChunks && found.zero_points) {
        first = found.zero_points, block_stride_ = kPanelColumns;
      }
    }
    parameters_ = kept(static_cast<const uint8_t*>(first)), block_stride_ = kept(block_stride_);
  }

  const int block_steps_;
  const Type scale_type_;
  const bool has_zero_points_;
  const uint32_t to_;
  const int8_t* codes_;
  const uint8_t* parameters_ = nullptr;
  uint32_t offsets_[Tile::kRowsPerThread], block_stride_ = 0;
  int steps_to_copy_, copied_left_, steps_left_;  // The last two are of the current block.
};

// Tiles of the same columns follow each other, so that their weights come from memory once.
template <class Tile>
JQ_INLINE Work find_work(const BlockProducts& call) {
  const unsigned down = (call.rows + Tile::kRows - 1) / Tile::kRows;
  int strip = blockIdx.x / down, product = 0;
  const auto strips = [&] {
    return (call.matrices[product].columns + Tile::kColumns - 1) / Tile::kColumns;
  };
  for (; strip >= strips(); ++product) strip -= strips();
  const BlockMatrices& matrices = call.matrices[product];
  const int row = blockIdx.x % down * Tile::kRows, column = strip * Tile::kColumns,
            batch = blockIdx.y;
  const int64_t choice =
      matrices.count == 1 ? 0 : clamp(matrices.choices[batch], 0, matrices.count - 1);
  const int64_t rows_batch = call.shares_rows ? 0 : batch;
  return {
      matrices,
      row,
      column,
      batch,
      choice * ((matrices.columns + kPanelColumns - 1) / kPanelColumns) + column / kPanelColumns,
      call.codes + (rows_batch * call.rows + row) * call.padded_depth,
      reinterpret_cast<const int2*>(call.row_blocks) +
          rows_batch * call.blocks.count * call.padded_rows + row};
}

template <class Tile, int kBits, bool kHasBlocks>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksAtOnce)
    multiply_tile(const __grid_constant__ BlockProducts call) {
  extern __shared__ __align__(1024) uint8_t shared[];
  using Source = BlockSource<Tile, kBits, kHasBlocks>;
  const Work work = find_work<Tile>(call);
  const BlockMatrices& matrices = work.matrices;
  const TilePanels panels = {
      matrices.panels + work.panel * matrices.lines * kLineBytes, work.panels_left(),
      static_cast<int>(call.blocks.count * call.blocks.octets * kBits / 4), matrices.lines};
  // A slice is whole blocks, or else whole stages.
  const int steps = call.padded_depth / kStepDepth,
            unit = kHasBlocks ? steps / call.blocks.count : 2;
  const int units = (steps + unit * Tile::kSlices - 1) / (unit * Tile::kSlices);
  const int first = Tile::slice() * units * unit, end = min(first + units * unit, steps);

  constexpr int kAcross = Tile::kColumns / 4;
  const int own = threadIdx.x % kAcross * 4, left = matrices.columns - work.column - own;
  Source source(call, work, Tile::slice() * units, first, end);
  LaneSums<Tile, int32_t> sums;
  TileLoop<Tile, kBits, Source>(source, panels, first, end).run(shared, sums);
  Four<float> bias = {}, scale = {};
  Four<int32_t> offset = {};
  JQ_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (matrices.bias && i < left) bias.element[i] = matrices.bias[work.column + own + i];
  }
  if (!kHasBlocks && left > 0)
    work.parameters(own / kPanelColumns, 0, 1).load<kBits>(own % kPanelColumns, scale, offset);
  kHasBlocks ? source.totals.spill(shared) : sums.spill(shared);
  __syncthreads();

  const int rows = left > 0 ? min(Tile::kRows, call.rows - work.row) : 0;
  _Pragma("unroll 4") for (int row = threadIdx.x / kAcross; row < rows;
                           row += Tile::kThreads / kAcross) {
    Four<float> results;
    if constexpr (kHasBlocks) {
      results = sum_slices<Tile, float>(shared, row, own);
    } else {
      const Four<uint32_t> whole = sum_slices<Tile, uint32_t>(shared, row, own);
      const int2 of_row = work.row_blocks[row];
      JQ_UNROLL
      for (int i = 0; i < 4; ++i)
        results.element[i] = centred(whole.element[i], offset.element[i], of_row) *
                             (bit_cast<float>(of_row.x) * scale.element[i]);
    }
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) results.element[i] += bias.element[i];
    const int64_t at =
        (int64_t{work.batch} * call.rows + work.row + row) * matrices.columns + work.column + own;
    store_floats(call.output_type, matrices.output, at, matrices.columns, left, results);
  }
}

template <class Tile>
int64_t count_tiles(const BlockProducts& call) {
  int64_t strips = 0;
  for (int i = 0; i < call.products; ++i)
    strips += divide_up(call.matrices[i].columns, Tile::kColumns);
  return strips * divide_up(call.rows, Tile::kRows);
}

template <class Tile, int kBits, bool kHasBlocks>
constexpr int kSharedBytes = TileLoop<Tile, kBits, BlockSource<Tile, kBits, kHasBlocks>>::kBytes;

template <class Tile, int kBits, bool kHasBlocks>
void launch(const BlockProducts& call, cudaStream_t stream) {
  constexpr int kBytes = kSharedBytes<Tile, kBits, kHasBlocks>;
  const auto kernel = multiply_tile<Tile, kBits, kHasBlocks>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  // Code that was compiled for Hopper waits for its rows, and fetches weights until then.
  cudaFuncAttributes compiled = {};
  cudaFuncGetAttributes(&compiled, kernel);
  cudaLaunchAttribute starts_early = {};
  starts_early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  starts_early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t options = {dim3(count_tiles<Tile>(call), call.batches),
                                      dim3(Tile::kThreads),
                                      kBytes,
                                      stream,
                                      &starts_early,
                                      compiled.ptxVersion >= 90};
  cudaLaunchKernelEx(&options, kernel, call);
}

template <int kBits, bool kHasBlocks>
void launch_best(const BlockProducts& call, cudaStream_t stream) {
  // 16 rows by 32 columns in eight slices, 64 by 64 in four, and 128 by 128.
  using Few = TileShape<2, 2, 1, 1, 8, kBits == 4 || !kHasBlocks ? 4 : 3, 2>;
  using Some = TileShape<8, 1, 1, 4, 4, kHasBlocks ? 4 : 5, 1>;
  using Many = TileShape<16, 1, 1, 8, 1, 5, 1>;
  static_assert(kSharedBytes<Few, kBits, kHasBlocks> <= kLeastSharedBytes &&
                kSharedBytes<Many, kBits, kHasBlocks> <= kLeastSharedBytes);
  const Gpu gpu;
  if (call.rows <= Few::kRows || 2 * count_tiles<Some>(call) * call.batches < gpu.multiprocessors) {
    launch<Few, kBits, kHasBlocks>(call, stream);
  } else if (kSharedBytes<Some, kBits, kHasBlocks> <= gpu.shared_bytes &&
             (call.rows <= Some::kRows ||
              2 * count_tiles<Many>(call) * call.batches < gpu.multiprocessors)) {
    launch<Some, kBits, kHasBlocks>(call, stream);
  } else {
    launch<Many, kBits, kHasBlocks>(call, stream);
  }
}

}  // namespace

void multiply_blocks(const BlockProducts& call, cudaStream_t stream) {
  launch_quantize_rows(call, stream);
  const bool has_blocks = call.blocks.count > 1;
  (call.blocks.bits == 4 ? has_blocks ? launch_best<4, true> : launch_best<4, false>
   : has_blocks          ? launch_best<8, true>
                         : launch_best<8, false>)(call, stream);
}

}  // namespace jq::cuda
