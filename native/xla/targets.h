// The handlers of the custom-call targets, whose names operators/registry.h gives.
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
