#pragma once

#include <cstdint>

namespace lockstep::comm {

// Enqueues out = the sum of `members` arrays of bfloat16 that lie end to end, in their order and in
// float32: the bits of an all-reduce over peer memory. `count` is a multiple of 8.
void add_in_order(const void* terms, int members, int64_t count, void* out, void* stream);

}  // namespace lockstep::comm
