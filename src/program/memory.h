#pragma once

#include <cstdint>

#include "plan/layout.h"
#include "program/program.h"

namespace lockstep {

// The bytes that a rank takes on its device, all but its KV cache. `plan`, the CUDA backend and the
// budget of the cache read this one account, and `bench --rehearse` sets it beside what a GPU
// shows.
struct MemoryAccount {
  int64_t weights = 0;
  int64_t activations = 0;
  int64_t peer_memory = 0;

  // These are 0 on the CPU.
  int64_t scratch = 0;
  int64_t batch = 0;     // Page tables, logit edits and masks of a step.
  int64_t rounding = 0;  // What cudaMalloc adds to all of the above.
  int64_t nccl = 0;      // An estimate. The budget of a running cell sees what NCCL really took.
  int64_t context = 0;
  int64_t graphs = 0;

  int64_t total() const {
    return weights + activations + peer_memory + scratch + batch + rounding + nccl + context +
           graphs;
  }
};

MemoryAccount memory_account(const Layout& layout, const Program& program);

// What the cell finds taken when it sizes the cache. The CPU's activations are not touched by then.
int64_t bytes_after_loading(const Layout& layout, const MemoryAccount& account);

// The room that the CUDA kernels of a Program's ops have for what outlives no op.
int64_t cuda_scratch_bytes(const Program& program, const Limits& limits);
// And for the output of a norm in FP8, which the products after it share.
int64_t rounded_norm_bytes(const Program& program);
// That output, if the op normalises whole rows.
BufferId output_of_norm(const Program& program, const op::Any& body);

// Beside weights that may multiply an input in FP8, CUDA keeps a byte for each row.
bool has_row_peaks(const Buffer& weight);
int64_t row_peak_bytes(const Program& program);

// The most tokens of an op::CompressedAttention whose vectors CUDA shares out in one launch.
inline constexpr int32_t kMostSplitRows = 256;

}  // namespace lockstep
