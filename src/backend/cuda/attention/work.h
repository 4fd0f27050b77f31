#pragma once

#include <cstdint>
#include <vector>

#include "backend/batch.h"
#include "base/range.h"
#include "plan/layout.h"
#include "program/cuda_limits.h"
#include "program/program.h"

// The tiles of the attention kernels, and how the host divides a batch.
namespace lockstep::cuda {

inline constexpr int kMlaCacheDim = kLatentDim + kRopeDim;
inline constexpr int kMlaQueryDim = kNopeDim + kRopeDim;
inline constexpr int kExpandedDim = kNopeDim + kMlaValueDim;  // One head's rows of kv_up.

inline constexpr int kDecodeHeads = 16;      // In one block of the decode kernel.
inline constexpr int kPromptTileRows = 128;  // Queries in one block of the prompt kernel.
inline constexpr int kPromptKeys = 128;      // Those that it takes at a time.

inline constexpr int32_t kNoLimit = 1 << 30;  // As a number of keys.

// The leading sequences of one token. Sequence i of them is row i.
int decode_rows(const Batch& batch);

// How decode attention cuts a row's keys where the batch must have no say: into parts of a power of
// two, the least that makes few enough. Each part has a slot for its result.
struct FixedParts {
  int32_t least_shift = 0;  // The logarithm of the fewest keys of a part. 0 lets the batch decide.
  int32_t most_shift = 0;   // That of the most parts.
  int32_t rows_at_once = kNoLimit;

  // For so many heads, of which `sharers` read the same keys.
  static FixedParts of(const Program& program, const Limits& limits, int heads, int sharers,
                       int value_dim);

  constexpr bool used() const { return least_shift > 0; }
  constexpr int32_t slots() const { return used() ? rows_at_once << most_shift : 0; }
};

// A prompt chunk against the keys at positions [key_begin, key_end).
struct Segment {
  Sequence sequence;
  int32_t key_begin = 0;
  int32_t key_end = 0;
  int32_t first_key_row = 0;  // Among the keys of its piece; a multiple of kPromptKeys.
  int32_t first_tile = 0;     // Among the query tiles of its piece; even.
};

// The work of one launch of the prompt kernel; small enough to be its parameter.
struct PromptLaunch {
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

// Covers the prompts' tokens at positions below `top_k` with pieces of at most `max_key_rows` keys.
// Only a longer context than that, a multiple of kPromptKeys, is cut, into segments of consecutive
// pieces.
std::vector<PromptLaunch> cut_into_pieces(const Batch& batch, int32_t max_key_rows, int32_t top_k);

// How latent attention goes through the prompts: all the pieces, for so many heads at a time.
struct HeadPasses {
  int32_t heads = 0;
  std::vector<PromptLaunch> pieces;
};

// There is room to expand `key_rows` keys for all heads. A context that is cut makes its queries
// stop and start again, so fewer heads take longer pieces, for as long as they fill the GPU.
HeadPasses plan_passes(const Batch& batch, int32_t heads, int32_t key_rows, int32_t top_k,
                       int multiprocessors);

// The rows of a prompt's tokens that see more than `top_k` positions, and so must select among
// them.
Range selecting_rows(const Sequence& sequence, int32_t top_k);

// Covers those rows of all prompts with runs of at most `max_rows`.
std::vector<Range> selecting_runs(const Batch& batch, int32_t top_k, int32_t max_rows);

// Cuts `rows` into as few runs of at most `max_rows` as it takes, of about the same size.
std::vector<Range> cut_evenly(Range rows, int64_t max_rows);

}  // namespace lockstep::cuda
