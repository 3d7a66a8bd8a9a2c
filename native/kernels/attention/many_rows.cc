// Attention for many rows of one head. A vector's lanes are rows, so the running softmax needs no
// sum across lanes. Each tile of keys and values is decoded once, and serves several panels of
// rows.
#include "kernels/attention/base.h"

namespace jq::JQ_ISA {
namespace {

constexpr int kPanelRows = 3 * kLanes, kTile = kManyRowsKeys;
constexpr int kAcross = kRegisters / 4;  // So many keys, or columns of values, are taken at a time.
static_assert(kMaxManyRows % kPanelRows == 0 && kVectorMultiple % kAcross == 0);

// Keeps the rows of a tile from sharing cache sets.
JQ_INLINE int64_t tile_stride(const VectorFormat& format) {
  return format.padded | kVectorMultiple;
}

// Its arrays lie as [column or key][kPanelRows].
struct Panel {
  const QueryRow* rows;
  int count;
  int32_t first, end;                // Some row sees the keys between these,
  int32_t shared_first, shared_end;  // and every row those between these.
  bool has_addends;
  float *queries, *sums;
  alignas(64) float tops[kPanelRows], totals[kPanelRows], caps[kPanelRows];
  alignas(64) int32_t firsts[kPanelRows], ends[kPanelRows];
};

struct Tile {
  int64_t first;
  float *keys, *values, *scores, *addends;
  int64_t key_stride, value_stride;
};

// to[j][i] = from[i][j], for kLanes values of i and `count` of j.
JQ_INLINE void rows_to_lanes(const float* from, int64_t stride, int64_t count, float* to) {
  for (int64_t at = 0; at < count; at += kLanes) {
    F32 square[kLanes];
    JQ_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * stride + at);
    transpose_lanes(square);
    JQ_UNROLL
    for (int i = 0; i < kLanes; ++i) store_as(to + (at + i) * kPanelRows, square[i]);
  }
}

JQ_INLINE void lanes_to_rows(const float* from, int64_t count, float* to) {
  for (int64_t at = 0; at < count; at += kLanes) {
    F32 square[kLanes];
    JQ_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = load(from + (at + i) * kPanelRows);
    transpose_lanes(square);
    JQ_UNROLL
    for (int i = 0; i < kLanes; ++i) store_as(to + i * count + at, square[i]);
  }
}

// sums[i] += scalars[i * across + k * along] * panel[k], for each k below `depth`.
template <int kVectors>
JQ_INLINE void accumulate(F32 (&sums)[kAcross][kVectors], const float* scalars, int64_t across,
                          int64_t along, const float* panel, int64_t depth) {
  JQ_ROLLED
  for (const float* end = panel + depth * kPanelRows; panel < end;
       panel += kPanelRows, scalars += along) {
    F32 lanes[kVectors];
    JQ_UNROLL
    for (int v = 0; v < kVectors; ++v) lanes[v] = load(panel + v * kLanes);
    JQ_UNROLL
    for (int i = 0; i < kAcross; ++i) {
      const F32 scalar = splat(scalars[i * across]);
      JQ_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[i][v] = fused(scalar, lanes[v], sums[i][v]);
    }
  }
}

template <int kVectors>
JQ_INLINE void store_sums(const F32 (&sums)[kAcross][kVectors], float* to) {
  JQ_UNROLL
  for (int i = 0; i < kAcross; ++i) {
    JQ_UNROLL
    for (int v = 0; v < kVectors; ++v) store_as(to + i * kPanelRows + v * kLanes, sums[i][v]);
  }
}

template <int kVectors>
__attribute__((noinline)) void score(const Panel& panel, const Tile tile, int64_t width, int begin,
                                     int end) {
  for (int key = begin; key < end; key += kAcross) {
    F32 sums[kAcross][kVectors] = {};
    accumulate(sums, tile.keys + key * tile.key_stride, tile.key_stride, 1, panel.queries, width);
    store_sums(sums, tile.scores + key * kPanelRows);
  }
}

template <int kVectors>
__attribute__((noinline)) void add_values(const Panel& panel, const Tile tile, int64_t width,
                                          const float* factors, int begin, int end) {
  for (int64_t column = 0; column < width; column += kAcross) {
    float* held = panel.sums + column * kPanelRows;
    F32 sums[kAcross][kVectors];
    JQ_UNROLL
    for (int i = 0; i < kAcross; ++i) {
      JQ_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[i][v] = load(held + i * kPanelRows + v * kLanes) * load(factors + v * kLanes);
    }
    accumulate(sums, tile.values + begin * tile.value_stride + column, 1, tile.value_stride,
               tile.scores + begin * kPanelRows, end - begin);
    store_sums(sums, held);
  }
}

// Turns the scores of kLanes rows into weights. Gives the factor for what was summed before.
JQ_INLINE F32 weigh(Panel& panel, const Tile& tile, bool has_cap, int lane, int begin, int end) {
  float* const scores = tile.scores + lane;
  const auto change = [&](auto function) JQ_LAMBDA {
    for (int key = begin; key < end; ++key)
      store_as(scores + key * kPanelRows, F32(function(load(scores + key * kPanelRows), key)));
  };
  if (has_cap) {
    change([cap = load(panel.caps + lane)](F32 x, int)
               JQ_LAMBDA { return cap * hyperbolic_tangent(x); });
  }
  if (panel.has_addends) {
    change([addends = tile.addends + lane](F32 x, int key)
               JQ_LAMBDA { return with_addends(x, load(addends + key * kPanelRows)); });
  } else if (tile.first + begin < panel.shared_first || tile.first + end > panel.shared_end) {
    const int32_t offset = tile.first;
    const I32 first = load(panel.firsts + lane) - offset, last = load(panel.ends + lane) - offset;
    change([=](F32 x, int key)
               JQ_LAMBDA { return ((first <= key) & (last > key)) ? x : splat(-kInfinity); });
  }
  const F32 before = load(panel.tops + lane);
  F32 tops[2] = {before, before};
  for (int key = begin; key < end; key += 2) {
    JQ_UNROLL
    for (int i = 0; i < 2; ++i) tops[i] = max(tops[i], load(scores + (key + i) * kPanelRows));
  }
  const F32 top = max(tops[0], tops[1]), factor = exp_of_negative(before - top);
  F32 total = splat(0.0f);
  change([&](F32 x, int) JQ_LAMBDA {
    const F32 weight = exp_of_negative(x - top);
    total += weight;
    return weight;
  });
  store_as(panel.tops + lane, top);
  store_as(panel.totals + lane, fused(load(panel.totals + lane), factor, total));
  return factor;
}

// Returns whether any row of the panel sees a key of the tile.
bool gather_addends(const Panel& panel, const Tile& tile) {
  bool sees_any = false;
  for (int lane = 0; lane < panel.count; lane += kLanes) {
    alignas(64) float rows[kLanes][kTile];
    for (int i = 0; i < kLanes; ++i) {
      const Window window = lane + i < panel.count ? panel.rows[lane + i].narrowed : Window{};
      sees_any |= load_addends(window, tile.first, kTile, rows[i]);
    }
    rows_to_lanes(rows[0], kTile, kTile, tile.addends + lane);
  }
  return sees_any;
}

template <int kVectors>
void attend_to_tile(const AttentionForm& form, Panel& panel, const Tile& tile, int begin, int end) {
  // The scores of the keys that fill up a step are masked, and their values are never read.
  const int low = begin / kAcross * kAcross, high = (end + kAcross - 1) / kAcross * kAcross;
  score<kVectors>(panel, tile, form.key.padded, low, high);
  alignas(64) float factors[kPanelRows];
  JQ_ROLLED
  for (int lane = 0; lane < kVectors * kLanes; lane += kLanes)
    store_as(factors + lane, weigh(panel, tile, form.has_cap, lane, low, high));
  add_values<kVectors>(panel, tile, form.value.padded, factors, begin, end);
}

void start_panel(const AttentionForm& form, Panel& panel, float* staged) {
  panel.first = panel.shared_end = INT32_MAX, panel.end = panel.shared_first = 0;
  panel.has_addends = false;
  for (int i = 0; i < kPanelRows; ++i) {
    const QueryRow& row = panel.rows[least(i, panel.count - 1)];
    const Window& own = row.narrowed;
    panel.tops[i] = kLowest, panel.totals[i] = 0, panel.caps[i] = row.cap;
    panel.firsts[i] = own.first, panel.ends[i] = own.end;
    panel.shared_first = greatest(panel.shared_first, own.first);
    panel.shared_end = least(panel.shared_end, own.end);
    if (own.first >= own.end) continue;
    panel.first = least(panel.first, own.first), panel.end = greatest(panel.end, own.end);
    panel.has_addends |= own.mask || own.bias;
  }
  const int64_t width = form.key.padded;
  fill_floats(panel.sums, form.value.padded * kPanelRows, 0);
  for (int lane = 0; lane < panel.count; lane += kLanes) {
    for (int i = 0; i < kLanes; ++i)
      load_query(form, panel.rows[least(lane + i, panel.count - 1)], staged + i * width);
    rows_to_lanes(staged, width, width, panel.queries + lane);
  }
}

void finish_panel(const AttentionForm& form, const Panel& panel, RowFinisher& finisher,
                  float* staged) {
  const int64_t width = form.value.padded;
  for (int lane = 0; lane < panel.count; lane += kLanes) {
    lanes_to_rows(panel.sums + lane, width, staged);
    for (int i = lane; i < least(lane + kLanes, panel.count); ++i)
      finisher.finish(panel.rows[i], panel.tops[i], panel.totals[i], staged + (i - lane) * width);
  }
}

}  // namespace

int64_t many_rows_scratch(const AttentionForm& form) {
  return kMaxManyRows * (form.key.padded + form.value.padded) +
         kTile * (tile_stride(form.key) + tile_stride(form.value) + 2 * kPanelRows) +
         RowFinisher::scratch_floats(form);
}

void attend_many(const AttentionForm& form, Head head, const QueryRow* rows, int count,
                 float* scratch) {
  const auto take = [&](int64_t floats) JQ_LAMBDA { return (scratch += floats) - floats; };
  Tile tile;
  tile.key_stride = tile_stride(form.key), tile.value_stride = tile_stride(form.value);
  tile.keys = take(kTile * tile.key_stride), tile.values = take(kTile * tile.value_stride);
  tile.scores = take(kTile * kPanelRows), tile.addends = take(kTile * kPanelRows);

  Panel panels[kMaxManyRows / kPanelRows];
  const int panel_count = (count + kPanelRows - 1) / kPanelRows;
  int64_t first = form.length, end = 0;
  for (int i = 0; i < panel_count; ++i) {
    Panel& panel = panels[i];
    panel.rows = rows + i * kPanelRows, panel.count = least(kPanelRows, count - i * kPanelRows);
    panel.queries = take(form.key.padded * kPanelRows);
    panel.sums = take(form.value.padded * kPanelRows);
    start_panel(form, panel, tile.keys);
    first = least<int64_t>(first, panel.first), end = greatest<int64_t>(end, panel.end);
  }

  for (tile.first = first / kTile * kTile; tile.first < end; tile.first += kTile) {
    bool is_loaded = false;
    for (Panel* panel = panels; panel < panels + panel_count; ++panel) {
      const int64_t low = greatest<int64_t>(panel->first - tile.first, 0);
      const int64_t high = least<int64_t>(panel->end - tile.first, kTile);
      if (low >= high || (panel->has_addends && !gather_addends(*panel, tile))) continue;
      if (!is_loaded) {
        const int64_t keys = least<int64_t>(kTile, end - tile.first);
        load_vectors(form.key, head.keys + tile.first * form.key.stride, keys, tile.keys,
                     tile.key_stride);
        fill_floats(tile.keys + keys * tile.key_stride, (kTile - keys) * tile.key_stride, 0);
        load_vectors(form.value, head.values + tile.first * form.value.stride, keys, tile.values,
                     tile.value_stride);
        is_loaded = true;
      }
      (panel->count > 2 * kLanes ? attend_to_tile<3>
       : panel->count > kLanes   ? attend_to_tile<2>
                                 : attend_to_tile<1>)(form, *panel, tile, low, high);
    }
  }

  RowFinisher finisher(form, head, scratch);
  for (int i = 0; i < panel_count; ++i) finish_panel(form, panels[i], finisher, tile.values);
}

}  // namespace jq::JQ_ISA
