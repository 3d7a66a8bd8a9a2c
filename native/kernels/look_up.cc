#include "kernels/select.h"

namespace jq::JQ_ISA {

void look_up(const uint8_t* entries, const uint8_t* input, uint8_t* output, int64_t size) {
  const ByteTable table(entries);
  int64_t at = 0;
  for (; at + ByteTable::kStep <= size; at += ByteTable::kStep)
    table.look_up(input + at, output + at);
  for (; at < size; ++at) output[at] = entries[input[at]];
}

void wide_look_up(const uint16_t* entries, const uint16_t* input, uint16_t* output, int64_t size) {
  for (int64_t at = 0; at < size; ++at) output[at] = entries[input[at]];
}

}  // namespace jq::JQ_ISA
