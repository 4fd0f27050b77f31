#pragma once

#include <cstdint>
#include <span>

#include "backend/cpu/context.h"

// How tokens are found, stored and read in the cache.
namespace lockstep::cpu {

const Sequence& sequence_of(const Context& context, int64_t token);

// How many positions a token of `sequence` sees, its own included.
inline int64_t visible_to(const Sequence& sequence, int64_t token) {
  return sequence.context - (sequence.first_row + sequence.length - 1 - token);
}

inline int64_t cache_row(const Context& context, const Sequence& sequence, int32_t position) {
  const int32_t page_size = context.limits.page_size;
  const int64_t page = context.batch->pages[sequence.first_page + position / page_size];
  return page * page_size + position % page_size;
}

// Rounds a block of values, and returns its scale.
float round_to_fp8(std::span<const float> values, ScaleFormat format, uint8_t* codes);

// Takes a whole row. In FP8 it also stores the scales. Does nothing for padding.
void store_in_cache(const Context& context, BufferId cache, int64_t token, const float* values);

// Widens some columns of a row into `to`, and fills the rest of that with zeros. In FP8 they begin
// on a block of scales.
void load_from_cache(const Context& context, BufferId cache, int64_t row, Range columns,
                     std::span<float> to);

}  // namespace lockstep::cpu
