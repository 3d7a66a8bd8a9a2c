// Stages that run together, a strip of pixels at a time. What one hands to the next is never whole:
// it stays in the scratch memory of the thread, and so in its cache.
#pragma once

#include "plan/memory.h"
#include "plan/stage.h"
#include "runtime/executor.h"

namespace jq {

class Chain {
 public:
  struct Link {
    std::shared_ptr<const Stage> stage;
    Frame frame;         // of its result's buffer
    bool fills_margins;  // Of the stages that write a buffer, the first does.
    int64_t scratch_at = 0;
  };

  explicit Chain(const Link& first) : links_{first} {}

  // Whether it is worth taking in a stage that is the only user of the last one's result.
  bool gains_from(const Stage& next) const;
  void append(const Link& link) { links_.push_back(link); }
  // Chooses the strips, once it has all its stages.
  void finish();

  void run(Executor&, const Memory&) const;

  const std::vector<Link>& links() const { return links_; }
  double cycles() const { return cycles_; }

 private:
  static constexpr size_t kMaxLinks = 6;
  class Walker;
  // The pieces are numbered by parts of the columns, then equal shares of the pixels, then strips.
  struct Cut {
    int16_t shares, column_parts;
    int32_t strips;  // in a share
  };

  Cut cut_for(int64_t threads) const;
  int64_t longest_strip_bytes(size_t link, int64_t strip) const;

  std::vector<Link> links_;
  double cycles_ = 0;
  int64_t pixel_step_ = 1, pixel_unit_ = 1, max_strip_ = 0;
  Job job_;
};

}  // namespace jq
