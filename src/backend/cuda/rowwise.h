#pragma once

#include <cstdint>

#include "backend/cuda/context.h"
#include "program/cuda_limits.h"

// The ops that treat each row on its own. Their widths are multiples of 8.
namespace lockstep::cuda {

inline constexpr int kMaxMixedNormCols = 8192;  // If the norm also mixes experts' outputs.

// The outputs of a layer's experts, still to be weighted and added up. Matrices are bfloat16.
struct ExpertOutputs {
  BufferId out;
  const void* shared = nullptr;     // Optional; [rows, hidden]
  const void* routed = nullptr;     // [places, hidden]
  const int32_t* places = nullptr;  // [rows, top_k]; -1 for an expert of another rank.
  const float* weights = nullptr;   // [rows, top_k]
  int top_k = 0;
  bool only_chosen_rows = false;  // As in op::Experts.
};

void run(const Context& context, const op::Zero& op);
void run(const Context& context, const op::Embed& op);
void run(const Context& context, const op::PickSamples& op);
void run(const Context& context, const op::KeepTokens& op);
// out += terms, in float32 of any width.
void add_to(const Context& context, BufferId out, const float* terms);
// Both norms also write Context::rounded, if its source is their output.
void run(const Context& context, const op::Norm& op);
void run(const Context& context, const ExpertOutputs& mixture);
// If `mixture` has an output, that is op.in, and the same kernel computes it first.
void run(const Context& context, const op::AddNorm& op, const ExpertOutputs& mixture);

}  // namespace lockstep::cuda
