#pragma once

#include <cstdint>

#include "backend/cuda/gemm/dense.h"

// op::Linear, with or without groups of input columns.
namespace lockstep::cuda {

int64_t linear_scratch_bytes(const Program& program, const op::Linear& op);
void run_linear(const Context& context, const op::Linear& op, DenseGemm& gemm);

// Whether two consecutive ops multiply the same input, and are so small that run_linears() does
// both in one kernel.
bool share_a_launch(const Context& context, const op::Linear& first, const op::Linear& second);
void run_linears(const Context& context, const op::Linear& first, const op::Linear& second);

}  // namespace lockstep::cuda
