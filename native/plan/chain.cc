#include "plan/chain.h"

#include <numeric>

namespace jq {
namespace {

// A piece of work must take about this long to be worth a claim.
constexpr double kMinPieceCycles = 2000;
constexpr int64_t kPiecesPerThread = 4;
// A strip's results stay in the L2 cache, beside the weights of a whole chain.
constexpr int64_t kStripBytes = 64 << 10, kChainWeightBytes = 128 << 10;

// Threads split the columns if the weights are larger than the input, and otherwise the pixels.
// Each then reads only its part of the larger operand.
bool is_cut_by_columns(const Stage& stage) {
  return stage.columns > stage.pixels && stage.columns > stage.column_unit;
}

Range part_of(Range whole, int64_t unit, int64_t parts, int64_t index) {
  if (parts == 1) return whole;
  const int64_t units = divide_up(whole.size(), unit);
  const auto start = [&](int64_t i) {
    return std::min(whole.end, whole.begin + divide_up(units * i, parts) * unit);
  };
  return {start(index), start(index + 1)};
}

}  // namespace

bool Chain::gains_from(const Stage& next) const {
  const Stage& last = *links_.back().stage;
  int64_t weight_bytes = next.weight_bytes;
  for (const Link& link : links_) weight_bytes += link.stage->weight_bytes;
  if (links_.size() == kMaxLinks || weight_bytes > kChainWeightBytes || is_cut_by_columns(last) ||
      is_cut_by_columns(next) || next.inputs[0].channels != last.columns) {
    return false;
  }
  // A chain ends on a narrow tensor, so that the next can hold the wide one.
  if (!next.needs.windows) return next.columns <= 2 * last.columns;
  // Each thread computes again the lines that its first window shares, which must be few.
  const auto has_windows = [](const Link& link) { return link.stage->needs.windows.has_value(); };
  const Windows& windows = *next.needs.windows;
  const int64_t line_bytes = windows.width.size * windows.channels;
  const int64_t reach = (windows.height.window - 1) * windows.height.dilation;
  return windows.height.size * line_bytes > 2 * kStripBytes && 12 * reach <= windows.height.size &&
         std::none_of(links_.begin() + 1, links_.end(), has_windows);
}

// The most memory that a link's result needs for any strip of this many pixels.
int64_t Chain::longest_strip_bytes(size_t link, int64_t strip) const {
  const int64_t pixels = links_.back().stage->pixels;
  const Frame& frame = links_[link].frame;
  int64_t most = 0;
  for (int64_t first = 0; first < pixels; first += pixel_unit_) {
    Range some = {first, std::min(pixels, first + strip)};
    for (size_t i = links_.size() - 1; i > link; --i) some = links_[i].stage->reads(some);
    most = std::max(most, frame.start_of(some.end) - frame.start_of(some.begin));
  }
  return most;
}

void Chain::finish() {
  const int64_t pixels = links_.back().stage->pixels;
  double widest = 0;  // in bytes for each pixel of the last stage
  int64_t stage_scratch = 0;
  for (const Link& link : links_) {
    const Stage& stage = *link.stage;
    cycles_ += stage.cycles, stage_scratch = std::max(stage_scratch, stage.scratch_bytes);
    if (&link != &links_.back())
      widest = std::max(widest, 1.0 * stage.pixels * stage.columns / pixels);
    // A depthwise stage loses most by a bad cut, and an elementwise one least.
    const bool decides = stage.kind == Stage::kDepthwise || pixel_step_ == 1;
    if (stage.pixels == pixels && decides)
      pixel_step_ = stage.pixel_step, pixel_unit_ = stage.pixel_unit;
  }
  max_strip_ = round_up(widest > 0 ? std::min<double>(pixels, 1 + kStripBytes / widest) : pixels,
                        pixel_step_);
  job_.reserve(stage_scratch);
  for (size_t i = 0; i + 1 < links_.size(); ++i) {
    const int64_t overread = links_[i + 1].stage->overread();
    links_[i].scratch_at = job_.reserve(longest_strip_bytes(i, max_strip_) + overread);
  }
}

// One thread's strips. Where two follow each other, it keeps the lines that both read.
class Chain::Walker {
 public:
  Walker(const std::vector<Link>& links, const Memory& memory, uint8_t* scratch)
      : links_(links), memory_(memory), scratch_(scratch) {}

  void compute(Range pixels, Range columns) {
    const size_t last = links_.size() - 1;
    compute(last, memory_[links_[last].frame.view.buffer], pixels, columns);
  }

 private:
  void compute(size_t index, uint8_t* buffer, Range pixels, Range columns) {
    const Link& link = links_[index];
    const Stage& stage = *link.stage;
    const uint8_t* handed = index > 0 ? hold(index - 1, stage.reads(pixels)) : nullptr;
    Addresses at = {{}, buffer};
    for (size_t i = 0; i < stage.inputs.size(); ++i) {
      const int64_t input = stage.inputs[i].buffer;
      at.inputs[i] =
          index > 0 && input == links_[index - 1].frame.view.buffer ? handed : memory_[input];
    }
    stage.compute(at, pixels, columns, scratch_);
    if (link.fills_margins && columns.begin == 0) link.frame.fill_margins(buffer, pixels);
  }

  // Brings these pixels of a link's result into scratch, and gives where its buffer would start.
  uint8_t* hold(size_t index, Range pixels) {
    const Link& link = links_[index];
    const Range held = std::exchange(held_[index], pixels);
    uint8_t* const memory = scratch_ + link.scratch_at;
    const int64_t start = link.frame.start_of(pixels.begin);
    if (held.begin <= pixels.begin && pixels.begin < held.end) {
      std::memmove(memory, memory + (start - link.frame.start_of(held.begin)),
                   link.frame.start_of(held.end) - start);
      pixels.begin = held.end;
    }
    if (pixels.size() > 0) compute(index, memory - start, pixels, {0, link.stage->columns});
    return memory - start;
  }

  const std::vector<Link>& links_;
  const Memory& memory_;
  uint8_t* const scratch_;
  Range held_[kMaxLinks] = {};
};

Chain::Cut Chain::cut_for(int64_t threads) const {
  const Stage& last = *links_.back().stage;
  const int64_t each =
      threads == 1 ? 1 : std::min<double>(cycles_ / kMinPieceCycles / threads, kPiecesPerThread);
  const int64_t blocks = links_.size() > 1 ? 1 : divide_up(last.columns, last.column_unit);
  const int64_t units = divide_up(last.pixels, pixel_unit_);
  if (blocks > 1 && is_cut_by_columns(last)) {
    const int64_t parts = std::min(blocks, threads * each);
    const int64_t shares = std::min(units, threads / std::gcd(parts, threads));
    return {static_cast<int16_t>(parts >= 2 * threads ? 1 : shares), static_cast<int16_t>(parts),
            1};
  }
  const int64_t shares = std::min(units, threads), longest = divide_up(units, shares) * pixel_unit_;
  const int64_t strips =
      std::max(divide_up(longest, max_strip_), std::min(each, divide_up(longest, pixel_step_)));
  return {static_cast<int16_t>(shares), static_cast<int16_t>(std::min(blocks, threads / shares)),
          static_cast<int32_t>(strips)};
}

void Chain::run(Executor& executor, const Memory& memory) const {
  constexpr int64_t kMaxThreads = 1024;
  Job job = job_;
  job.threads = std::clamp<double>(cycles_ / kMinPieceCycles / 2, 1,
                                   std::min(executor.threads(), kMaxThreads));
  const Cut cut = cut_for(job.threads);
  job.count = int64_t{cut.column_parts} * cut.shares * cut.strips;
  job.run(executor, [this, &memory, cut](Claims& claims, uint8_t* scratch) {
    const Stage& last = *links_.back().stage;
    Walker walker(links_, memory, scratch);
    claims.for_each([&](int64_t index) {
      const int64_t share = index / cut.strips;
      const Range pixels =
          part_of(part_of({0, last.pixels}, pixel_unit_, cut.shares, share % cut.shares),
                  pixel_step_, cut.strips, index % cut.strips);
      if (pixels.size() == 0) return;
      walker.compute(pixels, part_of({0, last.columns}, last.column_unit, cut.column_parts,
                                     share / cut.shares));
    });
  });
}

}  // namespace jq
