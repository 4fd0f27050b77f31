#pragma once

#include <cstdint>
#include <vector>

#include "backend/batch.h"
#include "plan/layout.h"
#include "program/program.h"

// The shapes that the attention kernels are compiled for, and how the host divides a batch.
namespace lockstep::cuda {

inline constexpr int kPageSize = 64;

inline constexpr int kLatentDim = 512;
inline constexpr int kRopeDim = 64;
inline constexpr int kNopeDim = 128;
inline constexpr int kMlaValueDim = 128;
inline constexpr int kMlaCacheDim = kLatentDim + kRopeDim;
inline constexpr int kMlaQueryDim = kNopeDim + kRopeDim;
inline constexpr int kExpandedDim = kNopeDim + kMlaValueDim;  // One head's rows of kv_up.

inline constexpr int kDecodeHeads = 16;      // In one block of the decode kernel.
inline constexpr int kPromptTileRows = 128;  // Queries in one block of the prompt kernel.

// Each throws an input error if no kernel fits.
void check_shape(const Limits& limits, const op::GqaAttention& op);
void check_shape(const Program& program, const Limits& limits, const op::MlaAttention& op);

// The leading sequences of one token. Sequence i of them is row i.
int decode_rows(const Batch& batch);

// A prompt chunk against the keys at positions [key_begin, key_end).
struct Segment {
  Sequence sequence;
  int32_t key_begin = 0;
  int32_t key_end = 0;
  int32_t first_key_row = 0;  // Among the keys of its piece; each segment starts a page.
  int32_t first_tile = 0;     // Among the query tiles of its piece.
};

// The work of one launch of the prompt kernel; small enough to be its parameter.
struct Piece {
  static constexpr int kMaxSegments = 64;

  int32_t count = 0;
  int32_t key_rows = 0;
  int32_t tiles = 0;
  Segment segments[kMaxSegments];

  // The segment that holds `index`, where `first` says what is being counted.
  constexpr const Segment& find(int32_t Segment::* first, int index) const {
    int segment = 0;
    while (segment + 1 < count && segments[segment + 1].*first <= index) ++segment;
    return segments[segment];
  }
};

// Covers the sequences after the decode rows with pieces of at most `max_key_rows` keys. Only a
// longer context than that, a multiple of kPageSize, is cut, into segments of consecutive pieces.
std::vector<Piece> cut_into_pieces(const Batch& batch, int32_t max_key_rows);

}  // namespace lockstep::cuda
