#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/layout.h"
#include "plan/step.h"
#include "program/program.h"

// Two-batch overlap. Each lane's rows are cut in two. An op of a micro-batch runs as if its half
// were the whole step, and in every activation the second's rows follow the first's. Both run on
// one stream: it is the network adapter that works meanwhile.
namespace lockstep {

// Runs a pass's layers, from the first that crosses nodes, once for each micro-batch. The two
// change places wherever one would wait for another node.
std::vector<Op> interleave_micro_batches(std::span<const Op> pass);

StepShape shape_of(MicroBatch part, const Layout& layout, const StepShape& whole);

// In bytes: where the second micro-batch begins, if the first has these extents.
inline int64_t second_offset(const Buffer& buffer, const Extents& first) {
  return buffer.storage == Storage::kActivation ? first.rows_of(buffer) * buffer.row_bytes() : 0;
}

}  // namespace lockstep
