// The instruction-set extensions that this processor has and its operating system enables.
#pragma once

#include <string>
#include <vector>

namespace jq {

const std::vector<std::string>& cpu_features();

}  // namespace jq
