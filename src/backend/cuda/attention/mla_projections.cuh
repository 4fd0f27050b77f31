#pragma once

#include "backend/cuda/attention/decode.cuh"

// What comes before and after attention over latents: kv_up's key rows are absorbed into the
// queries of decode rows, and its value rows turn their results into outputs.
namespace lockstep::cuda {

// Caches every token and rotates its queries: in place for prompts, and for the decode rows into
// `absorbed`, which is [rows, heads, kMlaCacheDim] and also gets the absorbed part.
void store_and_absorb(const Context& context, const op::MlaAttention& op, int rows, bf16* absorbed);

// Writes the decode rows of op.out. `merged` is room for [rows, heads, kLatentDim].
void merge_and_project(const Context& context, const op::MlaAttention& op, int rows,
                       const Partials& partials, bf16* merged);

}  // namespace lockstep::cuda
