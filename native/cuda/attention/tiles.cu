// Attention on the tensor cores, for floats of 16 bits. A thread block takes a tile of one head's
// rows, and walks in steps over the keys that any of them sees. Its warps have either 16 rows each,
// or the same 16 rows and a slice of each step. Lane 4 * g + t has the rows g and g + 8.
#include "cuda/attention/vectors.cuh"
#include "cuda/products/four.cuh"
#include "cuda/products/instructions.cuh"

namespace jq::cuda {
namespace {

using Layout = AttentionLayout;
constexpr int kWarps = 4, kWarpRows = 16, kStepKeys = 64;

// With slices, a thread block has little to compute, and needs more keys on their way.
__host__ __device__ constexpr int stages_for(int slices) { return slices > 1 ? 3 : 2; }

// The keys that a row sees lie from `first` to `end`. Its mask matters only if it has holes there.
struct Span {
  int first, end;
  bool has_holes;
};

// Returns a bit for each of 16 keys that a mask shows.
JQ_INLINE uint32_t shown_bits(const uint8_t* mask, int first, int length) {
  uint32_t bits = 0;
  if ((reinterpret_cast<uintptr_t>(mask) | length) % kChunkBytes == 0) {
    const auto words = *reinterpret_cast<const Four<uint32_t>*>(mask + first);
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) bits |= __vsetne4(words.element[i], 0) * 0x01020408 >> 24 << 4 * i;
  } else {
    JQ_UNROLL
    for (int i = 0; i < 16; ++i) bits |= (mask[min(first + i, length - 1)] != 0) << i;
  }
  return bits;
}

// All lanes of a warp call it for the same row.
JQ_INLINE Span find_span(const uint8_t* mask, int2 bounds, int length) {
  const int end = clamp(bounds.y, 0, length), first = clamp(bounds.x, 0, end);
  if (!mask) return first < end ? Span{first, end, false} : Span{length, 0, false};
  int low = length, high = 0, count = 0;
  _Pragma("unroll 2") for (int key = (first / 16 + threadIdx.x % kWarp) * 16; key < end;
                           key += 16 * kWarp) {
    const uint32_t bits =
        shown_bits(mask, key, length) & ~0u << max(first - key, 0) & ~(~0u << min(end - key, 16));
    if (bits) low = min(low, key + __ffs(bits) - 1), high = key + 32 - __clz(bits);
    count += __popc(bits);
  }
  low = __reduce_min_sync(~0u, low), high = __reduce_max_sync(~0u, high);
  return {low, high, __reduce_add_sync(~0u, count) < high - low};
}

template <class T>
JQ_INLINE void add_tile(float (&sums)[4], const uint32_t (&a)[4], const uint32_t* b) {
#define JQ_ADD_TILE(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, Bfloat16>) {
    JQ_ADD_TILE("bf16");
  } else {
    JQ_ADD_TILE("f16");
  }
#undef JQ_ADD_TILE
}

template <class T>
JQ_INLINE uint32_t narrow_pair(const float* two) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(two[0]), "f"(two[1]));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(two[0]), "f"(two[1]));
  }
  return pair;
}

// Combines the numbers of the four lanes that share a row.
template <class Combine>
JQ_INLINE float across_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(~0u, x, 1));
  return combine(x, __shfl_xor_sync(~0u, x, 2));
}

template <int kSlices, int kRows>
JQ_INLINE float greatest_of(const float (&tops)[kSlices][kRows], int row) {
  float greatest = kLowest;
  JQ_UNROLL
  for (int i = 0; i < kSlices; ++i) greatest = fmaxf(greatest, tops[i][row]);
  return greatest;
}

// A stage has a step's keys and then its values, each padded with zeros to kWidth.
template <int kWidth>
constexpr int kCacheBytes = kStepKeys * kWidth * 2;

template <int kWidth>
JQ_INLINE uint32_t chunk_at(uint32_t key, uint32_t chunk) {
  return key * kWidth * 2 + (chunk ^ key % 8) * kChunkBytes;
}

template <class T, int kWidth, int kSlices>
__global__ void __launch_bounds__(kWarps* kWarp, 2)
    attend_to_tile(const __grid_constant__ Attention call) {
  constexpr int kRows = kWarps / kSlices * kWarpRows, kKeys = kStepKeys / kSlices,
                kChunks = kWidth / 8, kThreads = kWarps * kWarp, kStride = kWidth / 4 + 2,
                kStages = stages_for(kSlices);
  extern __shared__ __align__(256) uint8_t shared[];
  __shared__ uint8_t* places[kRows][Attention::kBuffers];
  __shared__ Span spans[kRows];
  __shared__ float tops[kSlices][kRows], totals[kSlices][kRows];
  const AttentionForm& form = call.form;
  const int thread = threadIdx.x, warp = thread / kWarp, lane = thread % kWarp,
            length = form.length;
  // The last rows come first, since under a causal mask they take longest.
  const int first_row = (gridDim.x - 1 - blockIdx.x) / call.heads * kRows,
            rows = min(kRows, call.rows - first_row);
  for (int at = thread; at < kRows * Attention::kBuffers; at += kThreads) {
    const int row = at / Attention::kBuffers, buffer = at % Attention::kBuffers;
    places[row][buffer] =
        locate(call, blockIdx.x % call.heads * call.rows + first_row + min(row, rows - 1), buffer);
  }
  __syncthreads();

  const int slice = warp % kSlices, own_row = warp / kSlices * kWarpRows + lane / 4;
  uint32_t queries[kWidth / 16][4];
  JQ_UNROLL
  for (int i = 0; i < kWidth / 4; ++i) {
    const int pair = i / 2 * 4 + lane % 4;
    const auto* query =
        reinterpret_cast<const uint32_t*>(places[own_row + i % 2 * 8][Layout::kQuery]);
    queries[i / 4][i % 4] = 2 * pair < form.query.width ? query[pair] : 0;
  }
  float2 factors[2];
  JQ_UNROLL
  for (int i = 0; i < 2; ++i)
    factors[i] = *reinterpret_cast<const float2*>(places[own_row + 8 * i][Layout::kFactors]);
  const uint8_t* const caches[] = {chosen_cache(call, places[0], 0),
                                   chosen_cache(call, places[0], 1)};
  Span span = {};
  JQ_ROLLED
  for (int i = 0, row = warp * kRows / kWarps; i < kRows / kWarps; ++i, ++row) {
    const uint8_t *mask = places[row][Layout::kMask], *bounds = places[row][Layout::kBounds];
    if (i == 0 || mask != places[row - 1][Layout::kMask] ||
        bounds != places[row - 1][Layout::kBounds])
      span = find_span(mask, *reinterpret_cast<const int2*>(bounds), length);
    if (lane == 0) spans[row] = span;
  }
  __syncthreads();
  const Span one = spans[lane % kRows], other = spans[(lane + kWarp) % kRows];
  int first = __reduce_min_sync(~0u, min(one.first, other.first)),
      end = __reduce_max_sync(~0u, max(one.end, other.end));
  const Span own[] = {spans[own_row], spans[own_row + 8]};

  const uint32_t stages = shared_address(shared);
  const auto copy = [&](int start, int stage) {
    JQ_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (start >= end) break;
      const VectorFormat& format = i ? form.value : form.key;
      const int chunk = thread % kChunks, own_key = thread / kChunks;
      const uint8_t* from = caches[i] + (start + own_key) * format.stride + chunk * kChunkBytes;
      JQ_UNROLL
      for (int more = 0; more < kStepKeys; more += kThreads / kChunks) {
        const bool is_there = start + own_key + more < end && 8 * chunk < format.width;
        copy_chunk_or_zeros(stages + (2 * stage + i) * kCacheBytes<kWidth> +
                                chunk_at<kWidth>(own_key + more, chunk),
                            is_there ? from + more * format.stride : caches[i], is_there);
      }
    }
    end_copy_group();
  };

  // Hidden keys are read in a second pass, and only if they have any weight.
  JQ_ROLLED
  for (float hidden = -kInfinite;; hidden = form.fill, first = 0, end = length) {
    float top[] = {kLowest, kLowest}, total[2] = {}, sums[kWidth / 8][4] = {};
    JQ_ROLLED
    for (int i = 0; i < kStages - 1; ++i) copy(first + i * kStepKeys, i);
    JQ_ROLLED
    for (int start = first, stage = 0; start < end;
         start += kStepKeys, stage = stage == kStages - 1 ? 0 : stage + 1) {
      wait_for_copy_groups<kStages - 2>();
      __syncthreads();
      copy(start + (kStages - 1) * kStepKeys, stage == 0 ? kStages - 1 : stage - 1);
      const uint32_t keys = stages + 2 * stage * kCacheBytes<kWidth> + slice * kKeys * kWidth * 2;

      float scores[kKeys / 8][4] = {};
      JQ_UNROLL
      for (int i = 0; i < kWidth / 16 * kKeys / 16; ++i) {
        const int k = i / (kKeys / 16), n = i % (kKeys / 16);
        uint32_t loaded[4];
        load_rows(loaded, keys + n * 16 * kWidth * 2 +
                              chunk_at<kWidth>(lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2));
        add_tile<T>(scores[2 * n], queries[k], loaded);
        add_tile<T>(scores[2 * n + 1], queries[k], loaded + 2);
      }
      const int first_key = start + slice * kKeys;
      JQ_UNROLL
      for (int row = 0; row < 2; ++row) {
        const auto change = [&](auto function) {
          JQ_UNROLL
          for (int i = 0; i < kKeys / 4; ++i) {
            float& score = scores[i / 2][2 * row + i % 2];
            score = function(score, first_key + lane % 4 * 2 + i / 2 * 8 + i % 2);
          }
        };
        uint8_t* const* const place = places[own_row + 8 * row];
        change([&](float x, int) { return x * factors[row].x; });
        if (form.has_cap) change([&](float x, int) { return tanhf(x) * factors[row].y; });
        if (call.data[Layout::kBias]) {
          const auto* bias = reinterpret_cast<const float*>(place[Layout::kBias]);
          change([&](float x, int key) { return x + bias[min(key, length - 1)]; });
        }
        if (own[row].has_holes) {
          const uint8_t* const mask = place[Layout::kMask];
          change([&](float x, int key) { return mask[min(key, length - 1)] ? x : hidden; });
        }
        if (first_key < own[row].first || first_key + kKeys > own[row].end) {
          change([&](float x, int key) {
            return key >= own[row].first && key < own[row].end ? x
                   : key < length                              ? hidden
                                                               : -kInfinite;
          });
        }
        const float before = top[row];
        change([&](float x, int) { return top[row] = fmaxf(top[row], x), x; });
        top[row] = across_row(top[row], [](float a, float b) { return fmaxf(a, b); });
        const float factor = __expf(before - top[row]);
        total[row] *= factor;
        JQ_UNROLL
        for (int i = 0; i < kWidth / 4; ++i) sums[i / 2][2 * row + i % 2] *= factor;
        change([&](float x, int) { return x = __expf(x - top[row]), total[row] += x, x; });
      }
      JQ_UNROLL
      for (int k = 0; k < kKeys / 16; ++k) {
        const uint32_t weights[] = {
            narrow_pair<T>(scores[2 * k]), narrow_pair<T>(scores[2 * k] + 2),
            narrow_pair<T>(scores[2 * k + 1]), narrow_pair<T>(scores[2 * k + 1] + 2)};
        JQ_UNROLL
        for (int n = 0; n < kWidth / 16; ++n) {
          uint32_t loaded[4];
          load_columns(loaded, keys + kCacheBytes<kWidth> + k * 16 * kWidth * 2 +
                                   chunk_at<kWidth>(lane % 16, 2 * n + lane / 16));
          add_tile<T>(sums[2 * n], weights, loaded);
          add_tile<T>(sums[2 * n + 1], weights, loaded + 2);
        }
      }
    }

    // The slices' sums are brought to the greatest score of all, and take the place of the stages.
    if (lane % 4 == 0) tops[slice][own_row] = top[0], tops[slice][own_row + 8] = top[1];
    __syncthreads();
    bool weighs_hidden = false;
    JQ_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int row = own_row + 8 * i;
      const float greatest = greatest_of(tops, row), factor = __expf(top[i] - greatest);
      const float sum = across_row(total[i], [](float a, float b) { return a + b; });
      if (lane % 4 == 0) totals[slice][row] = sum * factor;
      auto* const to = reinterpret_cast<float2*>(shared) + (slice * kRows + row) * 2 * kStride;
      JQ_UNROLL
      for (int n = 0; n < kWidth / 8; ++n)
        to[4 * n + lane % 4] = {sums[n][2 * i] * factor, sums[n][2 * i + 1] * factor};
      weighs_hidden |= __expf(form.fill - greatest) > 0;
    }
    if (!__syncthreads_or(weighs_hidden && hidden == -kInfinite)) break;
  }

  const int four = thread % (kWidth / 4);
  for (int row = thread / (kWidth / 4); row < rows && 4 * four < form.result.width;
       row += kThreads / (kWidth / 4)) {
    Four<float> result = {};
    float total = 0;
    JQ_UNROLL
    for (int i = 0; i < kSlices; ++i) {
      const auto more = reinterpret_cast<Four<float>*>(shared)[(i * kRows + row) * kStride + four];
      total += totals[i][row];
      JQ_UNROLL
      for (int k = 0; k < 4; ++k) result.element[k] += more.element[k];
    }
    const float reciprocal = 1 / total;
    JQ_UNROLL
    for (float& element : result.element) element *= reciprocal;
    store_floats(form.result.type, places[row][Layout::kResult], 4 * four, 4, 4, result);
    if (four == 0 && call.data[Layout::kLogTotal])
      *reinterpret_cast<float*>(places[row][Layout::kLogTotal]) =
          greatest_of(tops, row) + logf(total);
  }
}

template <class T, int kWidth>
void launch(const Attention& call, cudaStream_t stream) {
  const bool has_slices = call.rows <= kWarpRows;
  const auto kernel = has_slices ? attend_to_tile<T, kWidth, kWarps> : attend_to_tile<T, kWidth, 1>;
  const int bytes = stages_for(has_slices ? kWarps : 1) * 2 * kCacheBytes<kWidth>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  kernel<<<call.heads * divide_up(call.rows, kWarps * kWarpRows), kWarps * kWarp, bytes, stream>>>(
      call);
}

}  // namespace

void attend_in_tiles(const Attention& call, cudaStream_t stream) {
  const bool is_narrow = std::max(call.form.key.width, call.form.value.width) <= 64;
  if (call.form.key.type == Type::kBfloat16) {
    (is_narrow ? launch<Bfloat16, 64> : launch<Bfloat16, kMaxTileWidth>)(call, stream);
  } else {
    (is_narrow ? launch<Float16, 64> : launch<Float16, kMaxTileWidth>)(call, stream);
  }
}

}  // namespace jq::cuda
