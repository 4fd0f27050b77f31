#pragma once

#include "backend/cuda/attention/compressed.cuh"
#include "backend/cuda/attention/vector_tile.cuh"
#include "program/memory.h"

// What a token of op::CompressedAttention attends to, and which part of that a block takes. Both
// may be made before enter_op().
namespace lockstep::cuda {

// A token's last entries, its window from the newest position back, and then its other entries. So
// whatever a decode step adds is in the first tile.
class VectorList {
 public:
  using Handle = VectorSources::Handle;

  __device__ VectorList(const CompressedLayer& layer, int row, int seen)
      : token(layer.step.block_rows > 0
                  ? TokenPlace(layer.step.batch,
                               layer.step.batch.sequences[row / layer.step.block_rows])
                  : TokenPlace(layer.step, row)),
        layer_(layer),
        recent_(layer.recent_count(seen)),
        entries_(layer.entry_count(seen)),
        leading_(min(entries_, NewVectors::kMostRows)) {
    static_assert(2 * NewVectors::kMostRows <= kTileKeys);
  }

  // Such a place can be looked up only after enter_op().
  __device__ bool is_selected(int place) const {
    return layer_.selection != nullptr && !is_recent(place);
  }

  __device__ Handle look_up(int place) const {
    if (place >= recent_ + entries_) return VectorSources::kNone;
    if (is_recent(place)) {
      const int position = token.position - (place - leading_);
      const int own = layer_.decoding ? -1 : token.row_of(position);
      return own >= 0 ? VectorSources::handle(VectorSources::kNew, own)
                      : VectorSources::handle(VectorSources::kRecent,
                                              layer_.recent.row(token.pages, position));
    }
    unsigned entry = place - leading_ + (place < leading_ ? entries_ : -recent_);
    if (layer_.selection != nullptr)
      entry = layer_.selection[int64_t{token.row} * layer_.most_entries + entry];
    const unsigned page = entry >> layer_.page_shift;
    return VectorSources::handle(VectorSources::kEntries,
                                 entry + ((token.pages[page] - page) << layer_.page_shift));
  }

  const TokenPlace token;

 private:
  __device__ bool is_recent(int place) const {
    return place >= leading_ && place < leading_ + recent_;
  }

  const CompressedLayer& layer_;
  int recent_;
  int entries_;
  int leading_;
};

// The part of a row's list that has one slot. The whole block makes it.
struct ListPart {
  int row;   // Among the step's.
  int seen;  // As in CompressedLayer.
  int slot;
  int index = 0;  // Among the row's parts. If it is past them, the slot is idle.
  int parts = 1;
  int first_tile = 0;
  int tiles;

  __device__ ListPart(const CompressedLayer& layer, const SplitRows& rows, int slot) : slot(slot) {
    Place place{slot, 0, 1};
    if (rows.splits()) place = find_place(layer, rows, slot);
    row = rows.first + place.row;
    seen = layer.seen(row);
    tiles = tiles_of(layer, seen);
    if (!rows.splits()) return;
    index = place.index;
    parts = max(1, min(place.most_parts, ((tiles * kTileKeys - 1) >> rows.least_shift) + 1));
    // Storing takes the first part about as long as a tile.
    const int head_start = rows.stores ? 1 : 0;
    const unsigned all = tiles + head_start;
    const auto begin = [&](int part) {
      return max(part, static_cast<int>(part * all / parts) - head_start);
    };
    first_tile = begin(index);
    tiles = begin(index + 1) - first_tile;
  }

 private:
  struct Place {
    int row;
    int index;
    int most_parts;
  };

  static __device__ int tiles_of(const CompressedLayer& layer, int seen) {
    return (layer.recent_count(seen) + layer.entry_count(seen) + kTileKeys - 1) / kTileKeys;
  }

  // A thread works out the slots of one row.
  static __device__ Place find_place(const CompressedLayer& layer, const SplitRows& rows,
                                     int slot) {
    static_assert(kMostSplitRows <= kVectorThreads);
    __shared__ int warp_tiles[kSlices];
    __shared__ Place found;
    const int row = threadIdx.x;
    // One more, so that even padding has a share.
    const int own = row < rows.count ? 1 + tiles_of(layer, layer.seen(rows.first + row)) : 0;
    int through = warp_running_sum(own);
    if (lane() == kWarpSize - 1) warp_tiles[own_slice()] = through;
    __syncthreads();
    const int of_warp = lane() < kSlices ? warp_tiles[lane()] : 0;
    const unsigned total = __reduce_add_sync(kWholeWarp, of_warp);
    through += __reduce_add_sync(kWholeWarp, lane() < own_slice() ? of_warp : 0);
    const int begin = row * rows.own_slots + (through - own) * rows.shared_slots / total;
    const int end = (row + 1) * rows.own_slots + through * rows.shared_slots / total;
    if (begin <= slot && slot < end) {
      // Rows of one length are cut alike, which may leave a slot idle.
      found = {row, slot - begin,
               rows.own_slots + static_cast<int>(own * rows.shared_slots / total)};
    }
    __syncthreads();
    return found;
  }
};

}  // namespace lockstep::cuda
