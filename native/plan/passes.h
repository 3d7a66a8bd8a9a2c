// Rewritings of a graph that keep every bit of its outputs, in the order in which they run.
#pragma once

#include "plan/graph.h"

namespace jq {

// Throws unless every step suits its operator. The passes rely on that.
void check(const Graph&, const Backend&);
// Turns each function of one tensor of bytes into a table, and joins tables that follow each other.
void make_tables(Graph&, const Backend&);
// Lets a product or a binary step take over a table after it that only clamps.
void fold_clamps(Graph&);
// Gives a stage to each step that one can compute, and lets it take over a table that follows.
void choose_stages(Graph&, const Backend&);

ByteMap identity_table();
// The table that looks up in `first`, and then in `second`.
ByteMap composed(ByteMap first, const ByteMap& second);
// Whether an elementwise step is on bytes that do not broadcast, with one set of parameters.
bool is_uniform_on_bytes(const Step&);

}  // namespace jq
