#pragma once

#include <cstdint>

#include "program/ops.h"

// The shapes that the CUDA kernels are compiled for. cuda_checks.h holds a Program to them.
namespace lockstep::cuda {

// Attention.
inline constexpr int kPageSize = 64;
inline constexpr int kLatentDim = 512;
inline constexpr int kRopeDim = 64;
inline constexpr int kNopeDim = 128;
inline constexpr int kMlaValueDim = 128;
inline constexpr int kVectorDim = 512;  // Of op::CompressedAttention, whose last kRopeDim rotate.
inline constexpr int kMostPooledSlots = 256;  // Of an entry of an op::Compressor.

// The widths of a head's part of kv_up. The constants above are DeepSeek's and Kimi's.
template <int kNopeWidth, int kValueWidth>
struct HeadShape {
  static constexpr int kNope = kNopeWidth;
  static constexpr int kValue = kValueWidth;

  static constexpr bool fits(const op::MlaAttention& op) {
    return op.nope_dim == kNope && op.value_dim == kValue;
  }
};
using DeepSeekHeads = HeadShape<kNopeDim, kMlaValueDim>;
// Only with a selection. Their prompts are never expanded: every token attends as a decode row
// does.
using GlmHeads = HeadShape<192, 256>;

// The indexers.
inline constexpr int kIndexDim = 128;
inline constexpr int kMostIndexHeads = 64;
inline constexpr int kMostSelected = 8192;
inline constexpr int kMostIndexedPositions = 1 << 20;

// Norms, and the residual streams of hyper-connections.
inline constexpr int kMaxNormCols = 16384;
inline constexpr int kStreams = 4;
inline constexpr int kStreamColUnit = 256;  // It divides a stream's width.
inline constexpr int kMaxStreamCols = 8192;

// Routing.
inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxExpertGroups = 32;

inline constexpr int64_t kMostFourBitBytes = int64_t{16}
                                             << 32;  // Their kernels count 16 at a time.
inline constexpr int kMaxVocabSize = 1 << 19;  // So that one block's EditWords fit any device.

}  // namespace lockstep::cuda
