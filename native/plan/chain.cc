#include "plan/chain.h"

namespace jq {
namespace {

// A piece of work must take about this long to be worth a claim.
constexpr double kMinPieceCycles = 2000;
constexpr int64_t kPiecesPerThread = 4;
// A strip's results stay in the L2 cache, beside the weights of a whole chain.
constexpr int64_t kStripBytes = 64 << 10, kChainWeightBytes = 128 << 10;

// Threads share what is smaller: each then reads only its part of the weights, or of the input.
bool is_cut_by_columns(const Stage& stage) {
  return stage.columns > stage.pixels && stage.columns > stage.column_unit;
}

Range part_of(int64_t size, int64_t unit, int64_t parts, int64_t index) {
  const int64_t units = divide_up(size, unit);
  return {units * index / parts * unit, std::min(size, units * (index + 1) / parts * unit)};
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
    if (stage.pixels != pixels) continue;
    if (stage.kind == Stage::kDepthwise || links_.size() == 1) pixel_unit_ = stage.pixel_unit;
  }
  if (pixel_unit_ == 1) pixel_unit_ = links_.front().stage->pixel_unit;
  max_strip_ = round_up(widest > 0 ? std::min<double>(pixels, 1 + kStripBytes / widest) : pixels,
                        pixel_unit_);
  job_.reserve(stage_scratch);
  for (size_t i = 0; i + 1 < links_.size(); ++i) {
    const int64_t overread = links_[i + 1].stage->overread();
    links_[i].scratch_at = job_.reserve(longest_strip_bytes(i, max_strip_) + overread);
  }
}

// One thread's strips. Where two follow each other, it keeps the lines that both read.
class Chain::Worker {
 public:
  Worker(const std::vector<Link>& links, const Memory& memory, uint8_t* scratch)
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

void Chain::run(Executor& executor, const Memory& memory) const {
  const Stage& last = *links_.back().stage;
  Job job = job_;
  const int64_t most_pieces = std::max(1.0, cycles_ / kMinPieceCycles);
  job.threads = std::clamp<int64_t>(most_pieces / 2, 1, executor.threads());
  const int64_t pieces =
      job.threads == 1 ? 1 : std::min(most_pieces / job.threads, kPiecesPerThread) * job.threads;
  const int64_t units = divide_up(last.pixels, pixel_unit_);
  const int64_t blocks = links_.size() > 1 ? 1 : divide_up(last.columns, last.column_unit);
  const bool by_columns = blocks > 1 && is_cut_by_columns(last);
  int64_t strips, column_parts;
  if (by_columns) {
    column_parts = std::min(blocks, pieces), strips = std::min(units, pieces / column_parts);
  } else {
    const int64_t needed = divide_up(units, max_strip_ / pixel_unit_);
    strips = std::min(units, round_up(std::max(pieces, needed), job.threads));
    column_parts = std::clamp<int64_t>(pieces / strips, 1, blocks);
  }
  job.count = strips * column_parts;
  job.run(executor, [this, &memory, &last, by_columns, strips, column_parts](Claims& claims,
                                                                             uint8_t* scratch) {
    Worker worker(links_, memory, scratch);
    claims.for_each([&](int64_t index) {
      const int64_t strip = by_columns ? index % strips : index / column_parts;
      const int64_t part = by_columns ? index / strips : index % column_parts;
      worker.compute(part_of(last.pixels, pixel_unit_, strips, strip),
                     part_of(last.columns, last.column_unit, column_parts, part));
    });
  });
}

}  // namespace jq
