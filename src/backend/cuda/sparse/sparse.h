#pragma once

#include <cstdint>

#include "backend/cuda/context.h"

// The indexer of sparse attention. The launches for a ShapeClass::kDecode batch depend on its
// extents alone, so they may be captured.
namespace lockstep::cuda {

int64_t scratch_bytes(const Program& program, const Limits& limits, const op::Indexer& op);
int64_t scratch_bytes(const Program& program, const Limits& limits,
                      const op::CompressedIndexer& op);
void run(const Context& context, const op::Indexer& op);
void run(const Context& context, const op::CompressedIndexer& op);

}  // namespace lockstep::cuda
