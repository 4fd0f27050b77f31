#pragma once

#include <cstdint>
#include <string>

#include "base/dtype.h"

namespace lockstep {

enum class Storage : uint8_t {
  kWeight,      // Written once, while loading. Whatever loading leaves out is zero.
  kActivation,  // Lives within one step.
  kState,       // Starts as zero and lives from step to step.
  kPlane,       // Cached data: row page * page_size + offset belongs to one token.
};

// What decides the number of rows in use.
enum class Rows : uint8_t {
  kFixed,
  kTokens,       // The tokens of this rank's lane.
  kSamples,      // The rows of logits of this rank's lane.
  kStageTokens,  // The tokens of every lane, lane after lane.
};

// A dense row-major matrix on a rank's device.
struct Buffer {
  std::string name;
  Storage storage = Storage::kActivation;
  DType dtype = DType::kF32;
  Rows rows = Rows::kFixed;
  int64_t capacity = 0;  // In rows. 0 for a plane, which is sized once the weights are loaded.
  int64_t cols = 0;

  int64_t row_bytes() const { return cols * size_of(dtype); }
  int64_t bytes() const { return capacity * row_bytes(); }
};

// The row counts of one step on one rank.
struct Extents {
  int32_t tokens = 0;
  int32_t samples = 0;
  int32_t stage_tokens = 0;

  int64_t rows_of(const Buffer& buffer) const {
    switch (buffer.rows) {
      case Rows::kTokens:
        return tokens;
      case Rows::kSamples:
        return samples;
      case Rows::kStageTokens:
        return stage_tokens;
      case Rows::kFixed:
        break;
    }
    return buffer.capacity;
  }
};

}  // namespace lockstep
