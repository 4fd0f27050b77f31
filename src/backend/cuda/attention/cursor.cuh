#pragma once

#include "backend/cuda/attention/decode.cuh"

namespace lockstep::cuda {

// What a stage of a decode kernel's pipeline holds: a row's queries, then each tile of its keys.
struct Item {
  enum Kind : int { kEnd, kQueries, kKeys, kLastKeys };

  Kind kind = kEnd;
  int row = 0;
  int keys = 0;  // From the tile's first to the end of the context.

  __device__ bool has_keys() const { return kind >= kKeys; }
  // A worker's result for a row goes to the sum of their indices, which no other pair can reach.
  __device__ int slot() const { return row + blockIdx.y; }
};

// Walks through the items of one worker (blockIdx.y), in tiles of kKeys keys. Whole warps make it,
// and every thread has the same copy.
template <int kKeys>
class Cursor {
 public:
  __device__ Cursor(const DeviceBatch& batch, int rows) {
    const int lane = threadIdx.x % kWarpSize;
    const auto tiles_of = [&](int row) {
      return row < rows ? tiles(batch.sequences[row].context) : 0;
    };
    int total = 0;
    for (int row = lane; row < rows; row += kWarpSize) total += tiles_of(row);
    total = __reduce_add_sync(kWholeWarp, total);
    const int workers = gridDim.y;
    share_ = max(1, (total + workers - 1) / workers);
    tile_ = blockIdx.y * share_;
    left_ = min(share_, total - tile_);
    if (left_ <= 0) return;

    for (int rows_passed = kWarpSize; rows_passed == kWarpSize; row_ += rows_passed) {
      const int own = tiles_of(row_ + lane);
      const bool passed = warp_running_sum(own) <= tile_;
      rows_passed = __popc(__ballot_sync(kWholeWarp, passed));
      tile_ -= __reduce_add_sync(kWholeWarp, passed ? own : 0);
    }
    enter_row(batch);
  }

  __device__ Item item() const {
    const int keys = context_ - tile_ * kKeys;
    const bool last = left_ == 1 || keys <= kKeys;
    if (left_ <= 0) return {};
    return {at_queries_ ? Item::kQueries : last ? Item::kLastKeys : Item::kKeys, row_, keys};
  }

  // Of the item's first key.
  __device__ int64_t cache_row() const {
    return int64_t{page_} * kPageSize + tile_ * kKeys % kPageSize;
  }

  // At a row's queries: the first of its workers says where all their results will be.
  __device__ void report_slots(const Partials& partials) const {
    if (tile_ > 0 || blockIdx.x > 0) return;
    const int others = (max(0, tiles(context_) - left_) + share_ - 1) / share_;
    partials.slots[row_] = {item().slot(), 1 + others};
  }

  __device__ void advance(const DeviceBatch& batch) {
    if (at_queries_) {
      at_queries_ = false;
    } else if (--left_ <= 0) {
      left_ = 0;
    } else if (++tile_ < tiles(context_)) {
      find_page(batch);
    } else {
      tile_ = 0;
      do ++row_;
      while (batch.sequences[row_].context == 0);
      enter_row(batch);
    }
  }

 private:
  static __device__ int tiles(int context) { return (context + kKeys - 1) / kKeys; }

  __device__ void enter_row(const DeviceBatch& batch) {
    context_ = batch.sequences[row_].context;
    first_page_ = batch.sequences[row_].first_page;
    at_queries_ = true;
    find_page(batch);
  }

  // One item ahead of its use, which hides the latency.
  __device__ void find_page(const DeviceBatch& batch) {
    page_ = batch.pages[first_page_ + tile_ * kKeys / kPageSize];
  }

  int row_ = 0;
  int context_ = 0;
  int first_page_ = 0;
  int page_ = 0;
  int tile_ = 0;   // Within the row.
  int share_ = 0;  // Tiles of a worker.
  int left_ = 0;
  bool at_queries_ = false;
};

// kThreads threads ask L2 for the cursor's tile of latents, if it is at one. Being only a hint, it
// may run while the new rows are still being stored.
template <int kThreads, int kKeys>
__device__ void prefetch_latents(const Cursor<kKeys>& cursor, const bf16* cache) {
  constexpr int kStride = 64 / sizeof(bf16);
  const Item item = cursor.item();
  if (!item.has_keys()) return;
  const bf16* first = cache + cursor.cache_row() * kMlaCacheDim;
  const int end = min(item.keys, kKeys) * kMlaCacheDim;
#pragma unroll 1
  for (int at = threadIdx.x % kThreads * kStride; at < end; at += kThreads * kStride) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(first + at));
  }
}

// Writes the log_weights of a warp's 16 heads from `first` on, of which `heads` exist.
__device__ inline void store_log_weights(const float (&log_weights)[2], float* first, int heads) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = threadIdx.x % kWarpSize / 4 + 8 * half;
    if (threadIdx.x % 4 == 0 && head < heads) first[head] = log_weights[half];
  }
}

}  // namespace lockstep::cuda
