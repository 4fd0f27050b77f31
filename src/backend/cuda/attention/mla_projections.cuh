#pragma once

#include "backend/cuda/attention/decode.cuh"

// What comes before and after attention over latents: kv_up's key rows are absorbed into the
// queries of decode rows, and its value rows turn their results into outputs.
namespace lockstep::cuda {

// Caches every token and rotates its queries: in place for prompts, and for the decode rows into
// `absorbed`, which is [rows, heads, kMlaCacheDim] and also gets the absorbed part.
void store_and_absorb(const Context& context, const op::MlaAttention& op, int rows, bf16* absorbed);

// Fills `absorbed` for some rows whose queries are rotated already.
void absorb_rotated(const Context& context, const op::MlaAttention& op, Range rows, bf16* absorbed);

// With this few rows, merging again for every 32 outputs costs less than a kernel of its own.
inline constexpr int kMostFusedRows = 4;

// Writes these rows of op.out. partials.merged has a stride of kMlaCacheDim, or is null, for at
// most kMostFusedRows rows.
void merge_and_project(const Context& context, const op::MlaAttention& op, Range rows,
                       const DecodeParams& decode);

// The two projections alone, made for many rows of DeepSeekHeads. The queries are rotated already,
// and both `absorbed` and `merged` are [rows.size(), heads, kMlaCacheDim].
void absorb_tall(const Context& context, const op::MlaAttention& op, Range rows, bf16* absorbed);
void unabsorb_tall(const Context& context, const op::MlaAttention& op, Range rows,
                   const bf16* merged);

}  // namespace lockstep::cuda
