// The custom-call targets of the library. Exported programs refer to them by name, so a released
// name keeps its operands, attributes and meaning for good: a change takes a new version suffix.
#pragma once

#include <map>
#include <string>

namespace jq {

// The handlers are listed by platform, and then by name. A name means the same on each platform.
inline std::map<std::string, std::map<std::string, void*>> targets;

// The plan's target has a handler for each of two stages.
struct PlanTarget {
  const void *instantiate, *execute;
};
extern const PlanTarget plan_target;

}  // namespace jq
