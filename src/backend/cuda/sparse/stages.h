#pragma once

#include <cstdint>

#include "backend/cuda/context.h"
#include "program/cuda_limits.h"

// The three stages of op::Indexer and op::CompressedIndexer, whose positions are its entries. Only
// a token that sees more than top_k positions has a choice to make, and the last two stages pass
// over all others.
namespace lockstep::cuda {

inline constexpr int kScoreAlignment = 512;

// A token with more positions than so many times top_k also gets the best score of each span.
inline constexpr int kSpanPositions = 16;
inline constexpr int kMostWithoutSpans = 2 * kSpanPositions;

constexpr bool searches_spans(int positions, int top_k) {
  return positions > kMostWithoutSpans * top_k;
}

// The queries as they meet an FP8 cache.
struct RoundedQueries {
  uint8_t* values = nullptr;  // [tokens, heads, kIndexDim], in E4M3.
  float* scales = nullptr;    // [tokens, heads]
};

// What either op searches.
struct Search {
  BufferId q;
  BufferId cache;
  BufferId selection;
  const float* head_weights = nullptr;
  int weights_stride = 0;
  int heads = 0;
  float scale = 0;
  int shift = 0;  // A position stands for 2^shift tokens.
};

// Consecutive tokens whose scores are in the scratch memory at once.
struct ScoredRun {
  static constexpr int kDecoding = -1;

  int first_row = 0;
  int rows = 0;
  int sequence = kDecoding;  // The prompt that they belong to, unless row i is sequence i.
  // [rows, stride()]: ordinal_of() each position's score, and then of each span's best.
  uint32_t* scores = nullptr;
  int positions = 0;  // That a row has room for; a multiple of kScoreAlignment.
  int shift = 0;      // As in Search.
  RoundedQueries rounded;

  static constexpr int stride_for(int positions) { return positions + positions / kSpanPositions; }
  constexpr int stride() const { return stride_for(positions); }
};

// Caches every token's key, rotates its queries, and writes the selections that involve no choice.
void store_index_keys(const Context& context, const op::Indexer& op, RoundedQueries rounded);
void store_index_keys(const Context& context, const op::CompressedIndexer& op,
                      RoundedQueries rounded);
void score_positions(const Context& context, const Search& search, const ScoredRun& run);
void select_positions(const Context& context, const Search& search, const ScoredRun& run);

// How many positions a token sees, or 0 for padding.
constexpr int visible_positions(const DeviceBatch& batch, int token, int shift) {
  return batch.cache_rows[token] < 0 ? 0 : (batch.positions[token] + 1) >> shift;
}

}  // namespace lockstep::cuda
