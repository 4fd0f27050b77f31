#pragma once

#include <cmath>

#include "backend/batch.h"
#include "backend/cuda/sampling/row_cluster.cuh"

namespace lockstep::cuda {

// op::Sample's logits. No product is fused with a later sum, so every pass sees the same bits.
struct Logits {
  const float* values;
  int rows;
  int width;  // Of a shard.
  int vocab_size;
  int block_tokens;  // Each block of a cluster takes this many; a multiple of 32.
  float scale;

  // Indexed by the tokens of `shard`.
  __device__ const float* of_shard(int row, int shard) const {
    return values + (int64_t{shard} * (rows - 1) + row) * width;
  }
  __device__ float at(int row, Token token) const {
    return __fmul_rn(scale, of_shard(row, token / width)[token]);
  }
};

inline constexpr Token kFiller = INT32_MAX;  // Loses every tie.

// Which of 32 consecutive tokens have an edit, and the index of the first of those edits.
struct EditWord {
  uint32_t mask;
  int32_t first;
};

// One block's share of one row. It is read anew for each pass, from the caches, and never written:
// logprobs need the logits as they were.
class LogitSlice {
 public:
  // The whole block calls it. `words` is shared memory for block_tokens / 32 of them. `allowed` is
  // the row's mask, which counts as edits, or null.
  __device__ LogitSlice(const Logits& logits, int row, const LogitEdit* edits, int edit_count,
                        const uint32_t* allowed, EditWord* words)
      : logits_(logits),
        row_(row),
        begin_(RowCluster::block() * logits.block_tokens),
        end_(min(begin_ + logits.block_tokens, logits.vocab_size)),
        edits_(edits),
        allowed_(allowed),
        words_(words),
        has_edits_(edit_count > 0 || allowed != nullptr) {
    if (!has_edits_) return;
    for (int i = threadIdx.x; i < logits.block_tokens / 32; i += RowCluster::kThreads)
      words[i].mask = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < edit_count; i += RowCluster::kThreads) {
      const Token token = edits[i].token;
      if (token < begin_ || token >= end_) continue;
      EditWord& word = words[(token - begin_) / 32];
      atomicOr(&word.mask, 1U << token % 32);
      if (i == 0 || edits[i - 1].token / 32 != token / 32) word.first = i;
    }
    __syncthreads();
  }

  __device__ bool has_edits() const { return has_edits_; }

  __device__ LogitSlice without_edits() const {
    LogitSlice plain = *this;
    plain.has_edits_ = false;
    return plain;
  }

  // Calls visit(token, logit) for this thread's tokens, in ascending order. It may pass over
  // logits under `least`, and add some of minus infinity for kFiller, so that a run of visits
  // needs no branch.
  template <class Visit>
  __device__ void for_each(Visit visit, float least = -INFINITY) const {
    constexpr int kRun = 7;
    // No loop here may be unrolled: ptxas 13.0 drops a negation from their trip counts on sm_90.
#pragma unroll 1
    for (int begin = begin_, shard = begin / logits_.width; begin < end_; ++shard) {
      const float* values = logits_.of_shard(row_, shard);
      const int end = min(end_, (shard + 1) * logits_.width);
      Token token = begin + threadIdx.x;
#pragma unroll 1
      for (; has_edits() && token < end; token += RowCluster::kThreads) {
        const float logit = edited(token, __fmul_rn(logits_.scale, values[token]));
        if (!(logit < least)) visit(token, logit);
      }
#pragma unroll 1
      for (; token < end; token += kRun * RowCluster::kThreads) {
        float run[kRun];
        bool wanted = false;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const Token own = token + i * RowCluster::kThreads;
          run[i] = own < end ? values[own] : 0;
        }
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          run[i] =
              token + i * RowCluster::kThreads < end ? __fmul_rn(logits_.scale, run[i]) : -INFINITY;
          wanted |= !(run[i] < least);
        }
        if (!wanted) continue;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const Token own = token + i * RowCluster::kThreads;
          visit(own < end ? own : kFiller, run[i]);
        }
      }
      begin = end;
    }
  }

 private:
  __device__ float edited(Token token, float logit) const {
    const EditWord word = words_[(token - begin_) / 32];
    const uint32_t bit = 1U << token % 32;
    if (allowed_ != nullptr && (allowed_[token / 32] & bit) == 0) return -INFINITY;
    if ((word.mask & bit) == 0) return logit;
    const LogitEdit edit = edits_[word.first + __popc(word.mask & (bit - 1))];
    return __fadd_rn(logit > 0 ? logit / edit.penalty : logit * edit.penalty, edit.bias);
  }

  const Logits& logits_;
  int row_;
  int begin_;
  int end_;
  const LogitEdit* edits_;
  const uint32_t* allowed_;
  const EditWord* words_;
  bool has_edits_;
};

}  // namespace lockstep::cuda
