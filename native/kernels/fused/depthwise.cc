// Depthwise convolutions. A window slides along its lines, kStackChannels channels at a time. Each
// column of pixels is loaded once, as stacks of lines, and serves every window that holds it.
#include "kernels/fused/stage.h"

namespace jq::JQ_ISA {
namespace {

constexpr int kUnitVectors = kStackChannels / kLanes;
constexpr int kStackBytes = kStackChannels * kStackLines * sizeof(StackWeight);

constexpr int stacks_for(int lines) { return (lines + kStackLines - 1) / kStackLines; }

template <int kWindow, int kStride>
struct Shape {
  // With a stride of one, the next line of results needs only one more line of pixels.
  static constexpr int kLines = kStride == 1 ? 2 : 1;
  static constexpr int kStacks = stacks_for(kWindow + kLines - 1);
  static constexpr int kUnitBytes = kLines * kWindow * kStacks * kStackBytes;
};

template <int kFilled, int kFirst = 0>
JQ_INLINE void load_stacks(const uint8_t* pixel, int64_t line, Stack* stacks) {
  constexpr int kLeft = kFilled - kFirst;
  *stacks = load_stack<(kLeft < kStackLines ? kLeft : kStackLines)>(pixel + kFirst * line, line);
  if constexpr (kLeft > kStackLines) {
    load_stacks<kFilled, kFirst + kStackLines>(pixel, line, stacks + 1);
  }
}

// Gives kLines lines of one unit of channels.
template <int kWindow, int kStride, int kLines, class Rescaler>
void slide(const DepthwiseLines& shared, const ByteStage& stage, const uint8_t* input,
           uint8_t* output, int64_t channel, int64_t width) {
  using Layout = Shape<kWindow, kStride>;
  constexpr int kFilled = kWindow + kLines - 1, kStacks = stacks_for(kFilled);
  constexpr int kPackPixels = 4 / kUnitVectors / kLines;
  static_assert((kPackPixels - 1) * kStride <= kDepthwiseOverread);
  const DepthwiseLines job = shared;  // a copy, which stores of bytes cannot alias
  const ByteClamp clamp(stage);
  const int16_t zero_point = stage.zero_point;
  const int64_t channels = job.end_channel - channel;

  const uint8_t* weights = job.weights + channel / kStackChannels * Layout::kUnitBytes;
  StackWeights factors[kLines * kWindow][kStacks];
  JQ_UNROLL
  for (int i = 0; i < kLines * kWindow; ++i) {
    JQ_UNROLL
    for (int k = 0; k < kStacks; ++k) {
      factors[i][k] = load_stack_weights(weights + (i * Layout::kStacks + k) * kStackBytes);
    }
  }
  const ColumnFields first = fields_at(stage, channel);
  const ColumnFields last = fields_at(stage, channel + kStackChannels - kLanes);
  const I32 starts[] = {first[0], last[0]};
  const Rescaler rescale[] = {Rescaler(first), Rescaler(last)};
  Stack columns[kWindow][kStacks] = {};
  const auto advance = [&](int count) JQ_LAMBDA {
    JQ_UNROLL
    for (int i = 0; i < kWindow; ++i) {
      if (i + count < kWindow) {
        JQ_UNROLL
        for (int k = 0; k < kStacks; ++k) columns[i][k] = columns[(i + count) % kWindow][k];
      } else {
        load_stacks<kFilled>(input, job.input_line, columns[i]);
        input += job.input_pixel;
      }
    }
  };
  const auto multiply = [&](I32* four) JQ_LAMBDA {
    JQ_UNROLL
    for (int pixel = 0; pixel < kPackPixels; ++pixel) {
      advance(kStride);
      JQ_UNROLL
      for (int line = 0; line < kLines; ++line) {
        I32* sums = four + (pixel * kLines + line) * kUnitVectors;
        JQ_UNROLL
        for (int i = 0; i < kUnitVectors; ++i) sums[i] = starts[i];
        JQ_UNROLL
        for (int i = 0; i < kWindow; ++i) {
          JQ_UNROLL
          for (int k = 0; k < kStacks; ++k) {
            if (k < line / kStackLines || k >= stacks_for(line + kWindow)) continue;
            add_stack(sums, columns[i][k], factors[line * kWindow + i][k]);
          }
        }
      }
    }
  };
  const auto store_pack = [&](const I32* four, int64_t pixels) JQ_LAMBDA {
    const Bytes bytes = clamp(Rescaler::pack(four, zero_point));
    JQ_UNROLL
    for (int i = 0; i < kPackPixels * kLines; ++i) {
      if (i / kLines > 0 && i / kLines >= pixels) break;
      uint8_t* to = output + i / kLines * job.output_pixel + i % kLines * job.output_line;
      if (__builtin_expect(channels >= kStackChannels, true)) {
        store_part<kUnitVectors>(to, bytes, i * kUnitVectors);
      } else {
        uint8_t spare[kStackChannels];
        store_part<kUnitVectors>(spare, bytes, i * kUnitVectors);
        copy_first<(kStackChannels + 1) / 2>(to, spare, channels);
      }
    }
    output += kPackPixels * job.output_pixel;
  };
  advance(kWindow - kStride);
  // Each step waits long for the one before it, so the next sums start before these are stored.
  // Plain NEON has no registers for both.
  constexpr bool kOverlaps = kUnitVectors == 1 || kStackLines > 1;
  I32 sums[4], four[4];
  multiply(sums);
  for (; width > kPackPixels; width -= kPackPixels) {
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) four[i] = rescale[i % kUnitVectors](sums[i]);
    if constexpr (kOverlaps) multiply(sums);
    store_pack(four, kPackPixels);
    if constexpr (!kOverlaps) multiply(sums);
  }
  JQ_UNROLL
  for (int i = 0; i < 4; ++i) four[i] = rescale[i % kUnitVectors](sums[i]);
  store_pack(four, width);
}

template <int kWindow, int kStride>
void convolve(const DepthwiseLines& job, const ByteStage& stage) {
  constexpr int kLines = Shape<kWindow, kStride>::kLines;
  // A run's pixels stay in the L1 cache from one unit of channels to the next.
  constexpr int64_t kRunBytes = 16 << 10, kMinRun = 16;
  const int64_t fitting = kRunBytes / ((kWindow + 1) * kStride * job.input_pixel) / 4 * 4;
  const int64_t run = fitting > kMinRun ? fitting : kMinRun;
  with_depthwise_rescaler(stage, [&](auto tag) JQ_LAMBDA {
    using Rescaler = typename decltype(tag)::Type;
    for (int64_t line = 0; line < job.lines; line += kLines) {
      const auto kernel = line + kLines <= job.lines ? slide<kWindow, kStride, kLines, Rescaler>
                                                     : slide<kWindow, kStride, 1, Rescaler>;
      for (int64_t x = 0; x < job.width; x += run) {
        const uint8_t* input = job.input + (line * job.input_line + x * job.input_pixel) * kStride;
        uint8_t* output = job.output + line * job.output_line + x * job.output_pixel;
        for (int64_t at = job.first_channel; at < job.end_channel; at += kStackChannels) {
          kernel(job, stage, input + at, output + at, at,
                 job.width - x < run ? job.width - x : run);
        }
      }
    }
  });
}

// The weights lie as [unit][result line][column of the window][stack][channel][line of the stack].
// Those of the second result line start a line lower.
template <int kWindow, int kStride>
void pack(const int8_t* weights, int64_t channels, uint8_t* packed) {
  using Layout = Shape<kWindow, kStride>;
  for (int64_t first = 0; first < channels; first += kStackChannels, packed += Layout::kUnitBytes) {
    const int count = channels - first < kStackChannels ? channels - first : kStackChannels;
    // The first line stays zero, and so do those after the window.
    int8_t taps[1 + Layout::kStacks * kStackLines][kWindow][kStackChannels] = {};
    for (int tap = 0; tap < kWindow * kWindow; ++tap) {
      __builtin_memcpy(taps[1 + tap / kWindow][tap % kWindow], weights + tap * channels + first,
                       count);
    }
    for (int stack = 0; stack < Layout::kUnitBytes / kStackBytes; ++stack) {
      const int line = stack / Layout::kStacks / kWindow, x = stack / Layout::kStacks % kWindow;
      const int top = 1 + stack % Layout::kStacks * kStackLines - line;
      StackWeight own[kStackChannels][kStackLines];
      JQ_ROLLED
      for (int i = 0; i < kStackChannels; ++i) {
        for (int y = 0; y < kStackLines; ++y) own[i][y] = taps[top + y][x][i];
      }
      __builtin_memcpy(packed + stack * kStackBytes, own, sizeof own);
    }
  }
}

template <int kWindow, int kStride, class Layout = Shape<kWindow, kStride>>
constexpr FusedDepthwise kDepthwise = {kStackChannels,         Layout::kLines,
                                       Layout::kUnitBytes,     kWindow * Layout::kStacks * kStride,
                                       pack<kWindow, kStride>, convolve<kWindow, kStride>};

}  // namespace

const FusedDepthwise* select_fused_depthwise(int64_t window, int64_t stride) {
  if (stride > 2) return nullptr;
  return window == 3   ? stride == 1 ? &kDepthwise<3, 1> : &kDepthwise<3, 2>
         : window == 5 ? stride == 1 ? &kDepthwise<5, 1> : &kDepthwise<5, 2>
                       : nullptr;
}

}  // namespace jq::JQ_ISA
