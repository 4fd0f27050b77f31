#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/ids.h"
#include "base/range.h"
#include "program/weight_format.h"

namespace lockstep {

enum class Storage : uint8_t {
  kWeight,      // Written once, while loading. Whatever loading leaves out is zero.
  kActivation,  // Lives within one step.
  kState,       // Starts as zero and lives from step to step.
  kPlane,       // Cached data, in the pages of its cache group.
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

// A dense row-major matrix on a rank's device.
struct Buffer {
  std::string name;
  Storage storage = Storage::kActivation;
  DType dtype = DType::kF32;
  Rows rows = Rows::kFixed;
  int64_t capacity = 0;  // In rows. 0 for a plane, which is sized once the weights are loaded.
  int64_t cols = 0;

  // With a quantised format, these have an entry for each block, in the same storage.
  //   An FP8 weight's blocks divide 128 x 128. They are smaller than the checkpoint's only where
  //   shards or fused matrices do not begin on one of those.
  //   A plane's blocks have one row, and their scales are always ScaleFormat::kPowerOfTwo.
  //   A four-bit weight's `dtype` is int32, and its `cols` counts codes, in whole groups.
  //   A weight with inline scales is written in `dtype`, and the backend rounds it.
  BufferId scales;
  WeightFormat format;
  BufferId zero_points;    // uint8
  BufferId tensor_scales;  // float32 [rows / tensor_scale_rows, tensor_scale_cols()]

  // Only for a plane, whose name is the same under every layout. A row has `parts` parts of equal
  // width, such as keys and values. Each holds the columns of the whole model's from `first_col`
  // on.
  int32_t parts = 1;
  int64_t first_col = 0;
  int32_t cache_group = 0;  // See WindowGroup.
  // Only in group 0, whose page size it divides. The row that holds a token is then its
  // Batch::cache_rows entry, divided by this.
  int32_t tokens_per_row = 1;

  // What so many of a row's columns take as they are written.
  int64_t bytes_of(int64_t columns) const {
    return format.is_four_bit() ? columns / 2 : columns * size_of(dtype);
  }
  int64_t row_bytes() const { return bytes_of(cols); }
  // What it takes on its device, without the next.
  int64_t bytes() const {
    if (!format.inline_scales) return capacity * row_bytes();
    return capacity * ceil_div(cols, format.block_cols) * group_bytes(rounding_of(format));
  }
  // The buffers that say what its elements stand for. Any may be absent.
  std::array<BufferId, 3> companions() const { return {scales, zero_points, tensor_scales}; }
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
