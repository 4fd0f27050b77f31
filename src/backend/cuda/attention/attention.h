#pragma once

#include <cstdint>

#include "backend/cuda/context.h"

// Attention over the paged cache. The launches for a ShapeClass::kDecode batch depend on its
// extents alone, so they may be captured.
namespace lockstep::cuda {

// The Context::scratch that the op needs for any batch within `limits`, on the current device.
int64_t scratch_bytes(const Program& program, const Limits& limits, const op::GqaAttention& op);
int64_t scratch_bytes(const Program& program, const Limits& limits, const op::MlaAttention& op);
int64_t scratch_bytes(const Program& program, const Limits& limits,
                      const op::CompressedAttention& op);

void run(const Context& context, const op::GqaAttention& op);
void run(const Context& context, const op::MlaAttention& op);
void run(const Context& context, const op::CompressedAttention& op);

}  // namespace lockstep::cuda
