// Decides which buffer each tensor lies in, and how.
//
// A slice of channels is a view of its source, and the operands of a join are written where the
// join has them. A buffer takes the form that its first users need. Any other user gets a copy.
#pragma once

#include "plan/stage.h"

namespace jq {

struct Buffer {
  Value whole;
  int64_t external = -1;  // its place among the inputs and outputs, if it is one of those
  bool is_dense = false;  // It must have no margins.
  std::optional<bool> is_signed = {};
  int64_t height = 0, width = 0;  // of its images, once a window has seen them
  int64_t top = 0, bottom = 0, left = 0, right = 0;
  std::optional<int32_t> margin_code = {};

  Frame frame(int64_t index) const;
  int64_t bytes() const;
};

class Layout {
 public:
  // Leaves the graph without slices and joins, and with any copies that are needed.
  Layout(Graph&, const Backend&);

  int64_t buffer_of(const Value& value) const { return places_[value.tensor].buffer; }
  View view_of(const Value&) const;

  std::vector<Buffer> buffers;

 private:
  struct Place {
    int64_t buffer = -1, first_channel = 0;
    Value made = {};  // the tensor, in the shape in which it is written
    std::vector<Value> copies = {};
  };
  // A general operator needs what XLA would hand it. A slice needs the channels that were written.
  struct Use : Needs {
    bool is_general = false, is_slice = false;
  };

  Step new_copy(const Value&);
  void separate_outputs();
  void mend_slices();
  void separate_joins();
  void place_results();
  void give_buffer(const Value&, bool is_general);
  bool claim(const Value&, const Use&);
  Value satisfied(const Value&, const Use&);

  Graph& graph_;
  const Backend& backend_;
  std::vector<Place> places_;
  std::vector<Step> steps_;  // those that are laid out so far
};

}  // namespace jq
