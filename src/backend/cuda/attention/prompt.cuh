#pragma once

#include "backend/cuda/attention/work.h"
#include "backend/cuda/launch.cuh"

// Causal attention for prompt chunks, one Piece at a time.
namespace lockstep::cuda {

struct Prompt {
  const bf16* queries;  // [tokens, query_cols]; a head is as wide as a key.
  int query_cols;
  const bf16* keys;  // Rows of key_cols, which hold the values too.
  int key_cols;
  bf16* out;  // [tokens, heads * value width]
  int heads;
  float scale;  // From base2_scale().

  // For expanded keys only.
  const bf16* cache = nullptr;  // Its rows end in the rotated part of the key.
  // What a segment that ends before its queries do leaves for the next one.
  float* carried_out = nullptr;          // Like `out`.
  float* carried_log_weights = nullptr;  // [tokens, heads]
};

// out = the piece's latents * kv_up^T, [key_rows, heads * kExpandedDim].
void expand_latents(const Context& context, const op::MlaAttention& op, const Piece& piece,
                    bf16* out);
// `keys` comes from expand_latents().
void attend_expanded(const Context& context, const Prompt& prompt, const Piece& piece);
// `keys` is the cache of an op::GqaAttention, and no segment is cut.
void attend_paged(const Context& context, const Prompt& prompt, const Piece& piece, int head_dim);

}  // namespace lockstep::cuda
