#pragma once

#include "backend/cuda/attention/plane.cuh"
#include "backend/cuda/attention/work.h"

// Causal attention for prompt chunks, one PromptLaunch at a time.
namespace lockstep::cuda {

struct PromptParams {
  const bf16* queries;  // [tokens, query_cols]; a head is as wide as a key.
  int query_cols;
  Plane cache;
  bf16* out;  // [tokens, heads * value width]
  int heads;
  float scale;  // From base2_scale().

  int first_head = 0;  // A launch takes the heads from here on, up to end_head.
  int end_head = heads;

  // For latent attention only, where `cache` holds just the rotated keys.
  const bf16* expanded = nullptr;  // From expand_latents().
  // What a segment that ends before its queries do leaves for the next one.
  float* carried_out = nullptr;  // Like `out`.
  float2* carried_weights =
      nullptr;  // [tokens, heads, 4]: the top and total of each of four lanes.
};

// out = the piece's latents * kv_up^T, [key_rows, heads.size() * kExpandedDim]. Rows between
// segments become zero.
void expand_latents(const Context& context, const op::MlaAttention& op, const PromptLaunch& piece,
                    Range heads, bf16* out);
void attend_expanded(const Context& context, const PromptParams& prompt, const PromptLaunch& piece);
void attend_expanded_on_hopper(const Context& context, const PromptParams& prompt,
                               const PromptLaunch& piece);
// The cache is that of an op::GqaAttention, and no segment is cut.
void attend_paged(const Context& context, const PromptParams& prompt, const PromptLaunch& piece,
                  int head_dim);

}  // namespace lockstep::cuda
