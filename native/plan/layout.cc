#include "plan/layout.h"

#include "plan/stages/elementwise.h"

namespace jq {

Frame Buffer::frame(int64_t index) const {
  const int64_t channels = whole.channels();
  const uint8_t flip = is_signed && *is_signed != (whole.type == Type::kInt8) ? 128 : 0;
  if (!margin_code) {
    const int64_t size = whole.size();
    return {{index, 0, channels, whole.pixels(), 1, channels, size, size, flip}, 0, 0, {}};
  }
  const int64_t line = (left + width + right) * channels;
  return {{index, top * line + left * channels, channels, width, height, channels, line,
           (top + height + bottom) * line, flip},
          top * line,
          left * channels,
          *margin_code ^ flip};
}

int64_t Buffer::bytes() const { return frame(0).start_of(whole.pixels()) * whole.item_size(); }

Layout::Layout(Graph& graph, const Backend& backend) : graph_(graph), backend_(backend) {
  separate_outputs();
  mend_slices();
  separate_joins();
  place_results();
  for (Step& step : graph.steps) {
    if (step.op == Op::kJoinChannels) continue;
    Use use = {step.stage ? step.stage->needs : Needs{}};
    use.is_slice = step.op == Op::kSliceChannels, use.is_general = !step.stage && !use.is_slice;
    for (Value& operand : step.operands) {
      if (operand.varies()) operand = satisfied(operand, use);
    }
    if (use.is_slice) {
      const Place& source = places_[step.input().tensor];
      places_[step.result.tensor] = {source.buffer, source.first_channel + step.options.numbers[0],
                                     step.result};
    } else {
      steps_.push_back(std::move(step));
    }
  }
  graph.steps = std::move(steps_);
}

View Layout::view_of(const Value& value) const {
  const Place& place = places_[value.tensor];
  Buffer buffer = buffers[place.buffer];
  if (value.channels() != place.made.channels()) buffer.whole = value;
  View view = buffer.frame(place.buffer).view;
  view.origin += place.first_channel, view.channels = value.channels();
  return view;
}

// Makes a step that copies a tensor, which must be of bytes.
Step Layout::new_copy(const Value& value) {
  Step step = {Op::kMap, {value}, graph_.new_tensor(value)};
  step.stage = std::make_shared<ElementwiseStage>(step, backend_);
  return step;
}

// Each output must be a whole buffer that a step writes.
void Layout::separate_outputs() {
  std::vector<bool> is_free(graph_.tensors);
  for (const Step& step : graph_.steps) is_free[step.result.tensor] = step.op != Op::kSliceChannels;
  for (Value& output : graph_.outputs) {
    if (is_free[output.tensor]) {
      is_free[output.tensor] = false;
      continue;
    }
    require(output.item_size() == 1, "an output that is not bytes is an input, or is repeated");
    output = graph_.steps.emplace_back(new_copy(output)).result;
  }
}

// Where a join has all the slices of a tensor, in their order, it takes that tensor instead.
void Layout::mend_slices() {
  const std::vector<Step*> makers = graph_.makers();
  for (Step& step : graph_.steps) {
    auto& parts = step.operands;
    for (size_t first = 0; step.op == Op::kJoinChannels && first < parts.size(); ++first) {
      const Step* start = makers[parts[first].tensor];
      if (!start || start->op != Op::kSliceChannels) continue;
      const Value whole = start->input();
      int64_t channels = 0;
      for (size_t end = first; end < parts.size() && channels < whole.channels();) {
        const Step* slice = makers[parts[end].tensor];
        if (!slice || slice->op != Op::kSliceChannels || slice->options.numbers[0] != channels ||
            slice->input().tensor != whole.tensor || !(slice->result.shape == parts[end].shape)) {
          break;
        }
        if ((channels += parts[end++].channels()) != whole.channels()) continue;
        parts[first] = whole;
        parts.erase(parts.begin() + first + 1, parts.begin() + end);
      }
    }
  }
}

// Each operand of a join must come from a stage or a join that can write it there, and only there.
void Layout::separate_joins() {
  std::vector<const Step*> free_makers(graph_.tensors);
  for (const Step& step : graph_.steps) {
    if (step.stage || step.op == Op::kJoinChannels) free_makers[step.result.tensor] = &step;
  }
  for (const Value& output : graph_.outputs) free_makers[output.tensor] = nullptr;
  std::vector<Step> steps;
  for (Step step : graph_.steps) {
    for (Value& operand : step.operands) {
      if (step.op != Op::kJoinChannels) break;
      const Step* maker = std::exchange(free_makers[operand.tensor], nullptr);
      const bool has_images = maker && (!maker->stage || maker->stage->kind == Stage::kDepthwise);
      if (!maker || maker->result.channels() != operand.channels() ||
          (has_images && !(maker->result.shape == operand.shape))) {
        operand = steps.emplace_back(new_copy(operand)).result;
      }
    }
    steps.push_back(std::move(step));
  }
  graph_.steps = std::move(steps);
}

void Layout::give_buffer(const Value& value, bool is_general) {
  places_.resize(graph_.tensors);
  places_[value.tensor] = {static_cast<int64_t>(buffers.size()), 0, value};
  buffers.push_back({value});
  if (is_general) claim(value, {{}, true});
}

void Layout::place_results() {
  places_.resize(graph_.tensors);
  for (const Value& input : graph_.inputs) give_buffer(input, true);
  for (auto step = graph_.steps.rbegin(); step != graph_.steps.rend(); ++step) {
    if (step->op == Op::kSliceChannels) continue;
    const bool is_join = step->op == Op::kJoinChannels;
    if (buffer_of(step->result) < 0) give_buffer(step->result, !step->stage && !is_join);
    Place place = places_[step->result.tensor];
    if (step->stage && step->stage->kind == Stage::kDepthwise) {
      buffers[place.buffer].height = step->stage->needs.windows->height.outputs;
      buffers[place.buffer].width = step->stage->needs.windows->width.outputs;
    }
    for (size_t i = 0; is_join && i < step->operands.size(); ++i) {
      place.made = step->operands[i];
      places_[place.made.tensor] = place;
      place.first_channel += place.made.channels();
    }
  }
  int64_t external = 0;
  for (const auto* values : {&graph_.inputs, &graph_.outputs}) {
    for (const Value& value : *values) {
      claim(value, {{}, true});
      buffers[buffer_of(value)].external = external++;
    }
  }
}

// Gives the tensor's buffer the form that this use needs, unless an earlier use stands in the way.
bool Layout::claim(const Value& value, const Use& use) {
  const Place& place = places_[value.tensor];
  Buffer buffer = buffers[place.buffer];
  const auto agree = [](auto& held, auto wanted) {
    return *(held = held.value_or(wanted)) == wanted;
  };
  const bool is_reshaped = value.channels() != place.made.channels();
  if (use.is_slice && is_reshaped) return false;
  if (use.is_general || is_reshaped) {
    if (buffer.margin_code || place.made.channels() != buffer.whole.channels()) return false;
    buffer.is_dense = true;
  }
  if (use.is_general && !agree(buffer.is_signed, value.type == Type::kInt8)) return false;
  if (use.is_signed && (buffer.external >= 0 || !agree(buffer.is_signed, *use.is_signed))) {
    return false;
  }
  if (use.windows) {
    const WindowAxis down = use.windows->height, across = use.windows->width;
    if (buffer.height == 0) buffer.height = down.size, buffer.width = across.size;
    const bool is_padded = down.padding + down.behind() + across.padding + across.behind() > 0;
    const bool has_other_images = buffer.height != down.size || buffer.width != across.size;
    if (has_other_images ||
        (is_padded && (buffer.is_dense || !agree(buffer.margin_code, use.padding_code)))) {
      return false;
    }
    buffer.top = std::max(buffer.top, down.padding);
    buffer.bottom = std::max(buffer.bottom, down.behind());
    buffer.left = std::max(buffer.left, across.padding);
    buffer.right = std::max(buffer.right, across.behind());
  }
  buffers[place.buffer] = buffer;
  return true;
}

// Gives the value itself, or a copy that suits the use.
Value Layout::satisfied(const Value& value, const Use& use) {
  if (claim(value, use)) return value;
  for (const Value& copy : places_[value.tensor].copies) {
    if (claim(value.in(copy), use)) return value.in(copy);
  }
  // A tensor that cannot be read in this shape is first copied in its own.
  const bool is_readable = claim(value, {});
  const Value copy =
      steps_.emplace_back(new_copy(is_readable ? value : places_[value.tensor].made)).result;
  give_buffer(copy, false);
  places_[value.tensor].copies.push_back(copy);
  return satisfied(value.in(copy), use);
}

}  // namespace jq
