#pragma once

#include "backend/cuda/attention/decode.cuh"
#include "backend/cuda/attention/panels.cuh"
#include "backend/cuda/attention/share.cuh"

// How a block of a decode kernel walks through its share of the keys.
namespace lockstep::cuda {

// What a stage of a decode kernel's pipeline holds: a row's queries, then each tile of its keys.
struct StageItem {
  // A worker's last keys of a row end either a part of its attention or the whole of it.
  enum Kind : int { kEnd, kQueries, kKeys, kEndOfPart, kEndOfWhole };

  // Without defaults, since it lives in shared memory.
  Kind kind;
  int row;
  int keys;  // From the tile's first to the row's last.
  int slot;  // Of the part's result.

  __device__ bool has_keys() const { return kind >= kKeys; }
  __device__ bool ends_row() const { return kind >= kEndOfPart; }

  // Where the result of the heads from `head` on belongs, and how far apart they lie.
  struct Result {
    bf16* first;
    int stride;
  };
  __device__ Result result(const SplitKvResults& partials, int head) const {
    const bool final = kind == kEndOfWhole && partials.merged != nullptr;
    const int stride = final ? partials.merged_stride : partials.value_dim;
    const int64_t index = int64_t{final ? row : slot} * partials.heads + head;
    return {(final ? partials.merged : partials.outputs) + index * stride, stride};
  }

  // Writes the log_weights of a warp's 16 heads from `head` on, of which `heads` exist.
  __device__ void store_log_weights(const float (&log_weights)[2], const SplitKvResults& partials,
                                    int head, int heads) const {
    float* first = partials.log_weights + int64_t{slot} * partials.heads + head;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = threadIdx.x % kWarpSize / 4 + 8 * half;
      if (threadIdx.x % 4 == 0 && own < heads) first[own] = log_weights[half];
    }
  }
};

// Walks through the items of one worker (blockIdx.y), in tiles of kKeys keys. Whole warps use it.
// Selected keys need a warp for each kWarpRows of a tile.
// It may be made before enter_op(), and advanced then too unless the keys are selected.
template <int kKeys>
class KeyCursor {
 public:
  __device__ explicit KeyCursor(const AttendedKeys& keys)
      : share_(keys.rows, [&](int row) { return tiles(keys.count(row)); }) {
    if (share_.left > 0 && keys.parts.used()) skip_to_part(keys);
    whole_ = share_.tile == 0;
    if (share_.left > 0) enter_part(keys);
  }

  __device__ StageItem item(const AttendedKeys& attended) const {
    if (share_.left <= 0) return {};
    const int keys = count_ - first_key();
    const bool last = keys <= kKeys || share_.left == 1 || begins_part(attended, share_.tile + 1);
    const StageItem::Kind kind = at_queries_               ? StageItem::kQueries
                                 : keys <= kKeys && whole_ ? StageItem::kEndOfWhole
                                 : last                    ? StageItem::kEndOfPart
                                                           : StageItem::kKeys;
    // No other row and worker have the same sum.
    const int slot = attended.parts.used() ? (share_.row << attended.parts.most_shift) +
                                                 (first_key() >> part_shift(attended))
                                           : share_.row + blockIdx.y;
    return {kind, share_.row, keys, slot};
  }

  // Of one of the item's keys; if they are selected, of one that for_own_rows() gives this warp.
  __device__ int cache_row(const AttendedKeys& keys, int key) const {
    if (keys.selected == nullptr) return found_ * kPageSize + first_key() % kPageSize + key;
    return __shfl_sync(kWholeWarp, found_, key % kWarpRows);
  }

  // One thread calls it at each item, so that a row's first and last worker name their slots.
  __device__ void report_slot(const SplitKvResults& partials, StageItem item) const {
    if (blockIdx.x > 0) return;
    if (item.kind == StageItem::kQueries && whole_) partials.slots[item.row].x = item.slot;
    if (item.has_keys() && item.keys <= kKeys) partials.slots[item.row].y = item.slot;
  }

  __device__ void advance(const AttendedKeys& keys) {
    if (at_queries_) {
      at_queries_ = false;
      if (keys.selected != nullptr) look_up(keys);
    } else if (--share_.left <= 0) {
      share_.left = 0;
    } else if (++share_.tile; share_.tile < tiles(count_) && !begins_part(keys, share_.tile)) {
      look_up(keys);
    } else {
      whole_ = share_.tile == tiles(count_);
      if (whole_) next_row(keys);
      enter_part(keys);
    }
  }

 private:
  static __device__ int tiles(int count) { return (count + kKeys - 1) / kKeys; }
  __device__ int first_key() const { return share_.tile * kKeys; }

  // The logarithm of the keys in each of this row's fixed parts.
  __device__ int part_shift(const AttendedKeys& keys) const {
    return max(keys.parts.least_shift, 32 - __clz((count_ - 1) >> keys.parts.most_shift));
  }
  __device__ bool begins_part(const AttendedKeys& keys, int tile) const {
    return keys.parts.used() && (tile * kKeys & ((1 << part_shift(keys)) - 1)) == 0;
  }
  // The tiles from here to the end of a fixed part or of the row.
  __device__ int rest_of_part(const AttendedKeys& keys) const {
    const int last_key = first_key() | ((1 << part_shift(keys)) - 1);
    return tiles(min(last_key + 1, count_)) - share_.tile;
  }

  __device__ void next_row(const AttendedKeys& keys) {
    share_.tile = 0;
    do ++share_.row;
    while (keys.count(share_.row) == 0);
  }

  // An earlier worker finishes the part that it has begun.
  __device__ void skip_to_part(const AttendedKeys& keys) {
    count_ = keys.count(share_.row);
    if (begins_part(keys, share_.tile)) return;
    const int skipped = rest_of_part(keys);
    share_.left -= skipped;
    share_.tile += skipped;
    if (share_.left > 0 && share_.tile == tiles(count_)) next_row(keys);
  }

  __device__ void enter_part(const AttendedKeys& keys) {
    count_ = keys.count(share_.row);
    if (keys.parts.used()) share_.left = max(share_.left, rest_of_part(keys));
    at_queries_ = true;
    if (keys.selected != nullptr) {
      first_entry_ = share_.row * keys.limit;
    } else {
      first_entry_ = keys.sequences[share_.row].first_page;
      look_up(keys);
    }
  }

  // One item ahead of its use, which hides the latency.
  __device__ void look_up(const AttendedKeys& keys) {
    const int key = first_key() + threadIdx.x / kWarpSize * kWarpRows + threadIdx.x % kWarpRows;
    found_ = keys.selected != nullptr ? keys.selected[first_entry_ + min(key, count_ - 1)]
                                      : keys.pages[first_entry_ + first_key() / kPageSize];
  }

  TileShare share_;
  int count_ = 0;        // Of the row's keys.
  int first_entry_ = 0;  // Of the row, in the pages or the selected rows.
  int found_ = 0;        // The tile's page, or the cache row of one of this warp's selected keys.
  bool whole_ = false;   // The part begins with the row's first key.
  bool at_queries_ = false;
};

}  // namespace lockstep::cuda
