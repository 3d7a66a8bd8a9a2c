// Attention for few rows to a head, as in generating. A thread block takes some rows of one head.
// Its lanes form teams, each of which runs a softmax over keys of its own, and reads those in
// place.
#include "cuda/attention/vectors.cuh"

namespace jq::cuda {
namespace {

using Layout = AttentionLayout;
constexpr int kKeysAtOnce = 4, kLeastTeam = 4;

__host__ __device__ constexpr int threads_for(int rows) { return rows == 1 ? 512 : 256; }

// Writes one number of a row's result, from sums(column).
template <class Sums>
JQ_INLINE void finish(const AttentionForm& form, uint8_t* result, uint8_t* log_total, int column,
                      float top, float total, Sums sums) {
  if (column < form.result.width)
    store_float(form.result.type, result, column, rotated(form.value, column, sums) / total);
  if (column == 0 && log_total) *reinterpret_cast<float*>(log_total) = top + logf(total);
}

template <class Piece, int kRows>
__global__ void __launch_bounds__(threads_for(kRows))
    attend_to_part(const __grid_constant__ Attention call, int team_size) {
  constexpr int kBlockThreads = threads_for(kRows), kMostTeams = kBlockThreads / kLeastTeam;
  __shared__ uint8_t* places[kRows][Attention::kBuffers];
  __shared__ float vectors[kRows][kMaxAttentionWidth], tops[kRows][kMostTeams],
      totals[kRows][kMostTeams];
  __shared__ __align__(16) float team_sums[kRows][kBlockThreads * kLaneWidth];
  const AttentionForm& form = call.form;
  const int down = (call.rows + kRows - 1) / kRows, thread = threadIdx.x, length = form.length;
  const int rows = min(kRows, call.rows - static_cast<int>(blockIdx.x % down) * kRows);
  const int first_row = blockIdx.x / down * call.rows + blockIdx.x % down * kRows;
  if (const int row = thread / Attention::kBuffers; row < kRows)
    places[row][thread % Attention::kBuffers] =
        locate(call, first_row + min(row, rows - 1), thread % Attention::kBuffers);
  __syncthreads();

  const int teams = kBlockThreads / team_size, team = thread / team_size,
            width = team_size * kLaneWidth;
  const int first = thread % team_size * kLaneWidth;
  const uint8_t* const caches[] = {chosen_cache(call, places[0], 0),
                                   chosen_cache(call, places[0], 1)};
  float2 factors[kRows];
  int2 bounds[kRows];
  JQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    factors[row] = *reinterpret_cast<const float2*>(places[row][Layout::kFactors]);
    bounds[row] = *reinterpret_cast<const int2*>(places[row][Layout::kBounds]);
  }
  for (int at = thread; at < kRows * width; at += kBlockThreads) {
    const auto read = [&](int i) {
      return i < form.query.width
                 ? load_float(form.query.type, places[at / width][Layout::kQuery], i)
                 : 0;
    };
    vectors[at / width][at % width] = rotated(form.key, at % width, read);
  }
  const auto visible_at = [&](int start) {  // It has a bit for each key and row.
    uint32_t bits = 0;
    JQ_UNROLL
    for (int i = 0; i < kKeysAtOnce * kRows; ++i) {
      const int key = start + i / kRows * teams + team, row = i % kRows;
      const uint8_t* const mask = places[row][Layout::kMask];
      const bool is_unmasked = !mask || mask[min(key, length - 1)];
      bits |= (is_unmasked & (key >= bounds[row].x) & (key < min(bounds[row].y, length))) << i;
    }
    return bits;
  };
  const int first_key = blockIdx.y * kKeysAtOnce * teams, stride = call.parts * kKeysAtOnce * teams;
  const uint32_t first_visible = visible_at(first_key);
  __syncthreads();
  float queries[kRows][kLaneWidth];
  JQ_UNROLL
  for (int i = 0; i < kRows * kLaneWidth; ++i)
    queries[i / kLaneWidth][i % kLaneWidth] = vectors[i / kLaneWidth][first + i % kLaneWidth];

  // Hidden keys are read in a second pass, and only if they have any weight.
  float top[kRows];
  JQ_ROLLED
  for (bool takes_all = false;; takes_all = true) {
    float total[kRows] = {}, sums[kRows][kLaneWidth] = {};
    JQ_UNROLL
    for (float& own : top) own = kLowest;
    uint32_t next_visible = first_visible;
    JQ_ROLLED
    for (int start = first_key; start < length; start += stride) {
      const uint32_t visible = next_visible;
      Piece keys[kKeysAtOnce], values[kKeysAtOnce];
      bool are_taken[kKeysAtOnce];
      JQ_UNROLL
      for (int i = 0; i < kKeysAtOnce; ++i) {
        const int key = start + i * teams + team;
        are_taken[i] = takes_all ? key < length : visible >> i * kRows & ((1 << kRows) - 1);
        if (!are_taken[i]) continue;
        keys[i].load(form.key, caches[0] + key * form.key.stride, first);
        values[i].load(form.value, caches[1] + key * form.value.stride, first);
      }
      next_visible = visible_at(start + stride);
      JQ_UNROLL
      for (int i = 0; i < kKeysAtOnce; ++i) {
        if (!(next_visible >> i * kRows & ((1 << kRows) - 1))) continue;
        const int key = start + stride + i * teams + team;
        prefetch_piece(form.key, caches[0] + key * form.key.stride, thread % team_size);
        prefetch_piece(form.value, caches[1] + key * form.value.stride, thread % team_size);
      }
      if (!takes_all && !__any_sync(~0u, visible)) continue;
      float scores[kRows][kKeysAtOnce] = {};
      JQ_UNROLL
      for (int i = 0; i < kLaneWidth * kKeysAtOnce * kRows; ++i) {
        const int k = i / kRows / kKeysAtOnce, key = i / kRows % kKeysAtOnce, row = i % kRows;
        scores[row][key] = multiply_add(queries[row][k], keys[key][k], scores[row][key]);
      }
      JQ_ROLLED
      for (int apart = team_size / 2; apart > 0; apart /= 2) {
        JQ_UNROLL
        for (int i = 0; i < kRows * kKeysAtOnce; ++i)
          scores[i % kRows][i / kRows] += __shfl_xor_sync(~0u, scores[i % kRows][i / kRows], apart);
      }
      const auto change = [&](auto function) {
        JQ_UNROLL
        for (int i = 0; i < kRows * kKeysAtOnce; ++i)
          scores[i % kRows][i / kRows] =
              function(scores[i % kRows][i / kRows], i % kRows, i / kRows);
      };
      change([&](float x, int row, int) { return x * factors[row].x; });
      if (form.has_cap) change([&](float x, int row, int) { return tanhf(x) * factors[row].y; });
      if (call.data[Layout::kBias]) {
        change([&](float x, int row, int i) {
          return x + reinterpret_cast<const float*>(
                         places[row][Layout::kBias])[min(start + i * teams + team, length - 1)];
        });
      }
      change([&](float x, int row, int i) {
        return visible >> (i * kRows + row) & 1 ? x : are_taken[i] ? form.fill : -kInfinite;
      });
      JQ_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const float before = top[row];
        JQ_UNROLL
        for (const float score : scores[row]) top[row] = fmaxf(top[row], score);
        const float factor = __expf(before - top[row]);
        total[row] *= factor;
        JQ_UNROLL
        for (float& sum : sums[row]) sum *= factor;
        JQ_UNROLL
        for (float& score : scores[row]) total[row] += score = __expf(score - top[row]);
      }
      JQ_UNROLL
      for (int i = 0; i < kKeysAtOnce * kLaneWidth * kRows; ++i) {
        const int key = i / kRows / kLaneWidth, k = i / kRows % kLaneWidth, row = i % kRows;
        sums[row][k] = multiply_add(scores[row][key], values[key][k], sums[row][k]);
      }
    }

    // The teams' sums are brought to the greatest score of all.
    JQ_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (first == 0) tops[row][team] = top[row];
    }
    __syncthreads();
    bool weighs_hidden = false;
    JQ_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float own = top[row];
      for (int other = thread % kWarp; other < teams; other += kWarp)
        top[row] = fmaxf(top[row], tops[row][other]);
      JQ_UNROLL
      for (int apart = kWarp / 2; apart > 0; apart /= 2)
        top[row] = fmaxf(top[row], __shfl_xor_sync(~0u, top[row], apart));
      const float factor = __expf(own - top[row]);
      if (first == 0) totals[row][team] = total[row] * factor;
      Vector<float, kLaneWidth> scaled;
      JQ_UNROLL
      for (int k = 0; k < kLaneWidth; ++k) scaled.element[k] = sums[row][k] * factor;
      reinterpret_cast<decltype(scaled)*>(team_sums[row])[thread] = scaled;
      weighs_hidden |= __expf(form.fill - top[row]) > 0;
    }
    __syncthreads();
    if (takes_all || !weighs_hidden) break;
  }

  float total[kRows] = {};
  JQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    if (thread >= width) break;
    float sum = 0;
    _Pragma("unroll 8") for (int other = 0; other < teams; ++other) sum +=
        team_sums[row][other * width + thread],
        total[row] += totals[row][other];
    vectors[row][thread] = sum;
  }
  __syncthreads();
  JQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    if (row >= rows || thread >= form.value.padded) break;
    if (call.parts == 1) {
      finish(form, places[row][Layout::kResult], places[row][Layout::kLogTotal], thread, top[row],
             total[row], [&](int i) { return vectors[row][i]; });
      continue;
    }
    float* state = call.states + (int64_t{first_row + row} * call.parts + blockIdx.y) *
                                     (kStateStart + form.value.padded);
    if (thread == 0) state[0] = top[row], state[1] = total[row];
    state[kStateStart + thread] = vectors[row][thread];
  }
}

// A thread block takes one row, and a thread one of its columns.
__global__ void merge_parts(const __grid_constant__ Attention call) {
  __shared__ float sums[kMaxAttentionWidth];
  const int size = kStateStart + call.form.value.padded;
  const float* const states = call.states + int64_t{blockIdx.x} * call.parts * size;
  float top = kLowest, total = 0, sum = 0;
  for (int part = 0; part < call.parts; ++part) top = fmaxf(top, states[part * size]);
  for (const float* state = states; state < states + call.parts * size; state += size) {
    const float factor = __expf(state[0] - top);
    total += factor * state[1];
    if (factor != 0) sum += factor * state[kStateStart + threadIdx.x];  // A hidden part may be NaN.
  }
  sums[threadIdx.x] = sum;
  __syncthreads();
  finish(call.form, locate(call, blockIdx.x, Layout::kResult),
         locate(call, blockIdx.x, Layout::kLogTotal), threadIdx.x, top, total,
         [&](int i) { return sums[i]; });
}

template <int kRows>
void launch(const Attention& call, cudaStream_t stream) {
  int team_size = kLeastTeam;
  while (team_size * kLaneWidth < std::max(call.form.key.padded, call.form.value.padded))
    team_size *= 2;
  const Type type = call.form.key.type;
  const auto kernel = type == Type::kFloat32    ? attend_to_part<FloatPiece<float>, kRows>
                      : type == Type::kBfloat16 ? attend_to_part<FloatPiece<Bfloat16>, kRows>
                      : type == Type::kFloat16  ? attend_to_part<FloatPiece<Float16>, kRows>
                                                : attend_to_part<CachePiece, kRows>;
  kernel<<<dim3(call.heads * divide_up(call.rows, kRows), call.parts), threads_for(kRows), 0,
           stream>>>(call, team_size);
}

}  // namespace

void attend(const Attention& call, cudaStream_t stream) {
  // Rows share the keys that a thread block reads, once there are enough to fill the GPU even so.
  constexpr int64_t kLeastRowsToShare = 256;
  const int64_t rows = int64_t{call.heads} * call.rows;
  (call.rows > 1 && rows * call.parts >= kLeastRowsToShare ? launch<4> : launch<1>)(call, stream);
  if (call.parts > 1) merge_parts<<<rows, call.form.value.padded, 0, stream>>>(call);
}

}  // namespace jq::cuda
