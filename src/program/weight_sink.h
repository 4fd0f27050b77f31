#pragma once

#include <cstdint>

#include "base/ids.h"

namespace lockstep {

// Consecutive rows of a buffer, from column 0.
struct Block {
  BufferId buffer;
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t cols = 0;  // At most the buffer's.
};

// Element (r, c) of a block is mean + deviation * random_weight(key, first + r * stride + c). The
// counter is the element's place in the whole tensor, so every layout gets the same model.
// A four-bit buffer gets random_codes(), whose counter is an eighth of that of their first element.
struct RandomValues {
  uint64_t key = 0;
  int64_t first = 0;
  int64_t stride = 0;
  float mean = 0;
  float deviation = 0;
};

// Where a loader puts weights. Several threads may call it at once, for blocks that do not overlap.
class WeightSink {
 public:
  virtual ~WeightSink() = default;

  // `data` is packed, in the buffer's type, and free for reuse on return.
  virtual void write(const Block& block, const void* data) = 0;
  virtual void fill_random(const Block& block, const RandomValues& values) = 0;
};

}  // namespace lockstep
