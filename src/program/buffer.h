#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/ids.h"
#include "base/range.h"
#include "plan/layout.h"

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
  kSent,         // What this rank sends to experts in a counted exchange, member after member.
  kReceived,     // What its own experts get there, member after member.
  // In the hop between nodes, each member of the rail has a piece, which is seldom full.
  kRailSent,      // Each piece has room for this rank's share of its lane's tokens.
  kRailReceived,  // Each has room for that member's share.
  kOne,           // One row, and as much room for a second micro-batch.
};

// A quantised row is cut into groups from column 0 on; the last may be partial. A group is four
// bytes that say what its codes stand for, and then the codes.
constexpr int64_t group_cols(Quantization quantization) {
  return quantization == Quantization::kInt4 ? 32 : 64;
}

constexpr int64_t group_bytes(Quantization quantization) {
  return 4 + group_cols(quantization) / (quantization == Quantization::kInt4 ? 2 : 1);
}

// A group of activations is rounded to E4M3 after a division by max(largest magnitude, 1e-4) / 448.
enum class ScaleFormat : uint8_t {
  kFloat32,
  kPowerOfTwo,  // That scale is first rounded up to a power of two: DeepSeek's "ue8m0".
};

// A dense row-major matrix on a rank's device.
struct Buffer {
  std::string name;
  Storage storage = Storage::kActivation;
  DType dtype = DType::kF32;
  Rows rows = Rows::kFixed;
  int64_t capacity = 0;  // In rows. 0 for a plane, which is sized once the weights are loaded.
  int64_t cols = 0;

  // Only in FP8: element (r, c) stands for its value times scales[r / block_rows][c / block_cols],
  // where `scales` is float32 in the same storage. Edge blocks may be partial. A weight's sizes
  // divide 128, and are less only where shards or fused matrices do not begin on a stored block.
  // A plane's blocks have one row, and their scales are always ScaleFormat::kPowerOfTwo.
  BufferId scales;
  int32_t block_rows = 0;
  int32_t block_cols = 0;
  // Only for an FP8 weight: how a kernel scales the activations, if it rounds them to meet it.
  ScaleFormat input_scale_format = ScaleFormat::kFloat32;

  // Only for a plane, whose name is the same under every layout. A row has `parts` parts of equal
  // width, such as keys and values. Each holds the columns of the whole model's from `first_col`
  // on.
  int32_t parts = 1;
  int64_t first_col = 0;

  // Only for a matrix on the CPU. It is written in `dtype`, and the backend rounds it to this.
  Quantization quantization = Quantization::kNone;

  int64_t row_bytes() const { return cols * size_of(dtype); }
  // What it takes on its device.
  int64_t bytes() const {
    if (quantization == Quantization::kNone) return capacity * row_bytes();
    return capacity * ceil_div(cols, group_cols(quantization)) * group_bytes(quantization);
  }
};

// The row counts of one step on one rank.
struct Extents {
  int32_t tokens = 0;
  int32_t samples = 0;
  int32_t stage_tokens = 0;
  // These two depend on the routing. They change within a step, after each exchange of counts.
  int32_t sent = 0;
  int32_t received = 0;
  int32_t rail_sent = 0;
  std::vector<int32_t> rail_ends;  // Where each piece of Rows::kRailReceived ends.
  int32_t chains = 0;              // As in LaneRows.

  int64_t rows_of(const Buffer& buffer) const {
    switch (buffer.rows) {
      case Rows::kTokens:
        return tokens;
      case Rows::kSamples:
        return samples;
      case Rows::kStageTokens:
        return stage_tokens;
      case Rows::kSent:
        return sent;
      case Rows::kReceived:
        return received;
      case Rows::kRailSent:
        return rail_sent;
      case Rows::kRailReceived:
        return rail_ends.empty() ? 0 : rail_ends.back();
      case Rows::kOne:
        return 1;
      case Rows::kFixed:
        break;
    }
    return buffer.capacity;
  }
};

}  // namespace lockstep
