#pragma once

#include "backend/cuda/moe/routing.h"
#include "backend/cuda/warp.cuh"

// Does what an ExpertGrouping describes, as a counting sort in shared memory.
namespace lockstep::cuda::moe {

// For each expert, its choices before a block's own, and all the others.
struct Counts {
  int earlier[kMaxExperts];
  int rest[kMaxExperts];
};

// Of some experts.
struct Totals {
  int rows;
  int tiles;
  int touched;
};

// The whole block calls it. `own` becomes the sum over the threads before, and it returns that
// over all.
__device__ inline Totals sum_over_block(Totals& own) {
  __shared__ Totals of_warps[kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  const auto sum = [](int value) -> int { return __reduce_add_sync(kWholeWarp, value); };
  const Totals through{warp_running_sum(own.rows), warp_running_sum(own.tiles), sum(own.touched)};
  if (lane() == kWarpSize - 1) of_warps[warp] = through;
  __syncthreads();
  const Totals theirs = lane() * kWarpSize < blockDim.x ? of_warps[lane()] : Totals{};
  own = {through.rows - own.rows + sum(lane() < warp ? theirs.rows : 0),
         through.tiles - own.tiles + sum(lane() < warp ? theirs.tiles : 0)};
  return {0, sum(theirs.tiles), sum(theirs.touched)};
}

// Adds each expert's first place to counts.earlier, and in the first block writes the tiles. A
// thread takes consecutive experts.
__device__ inline void cut_tiles(const ExpertGrouping& grouping, Counts& counts) {
  const bool stores = blockIdx.x == 0;
  const int share = (grouping.experts + blockDim.x - 1) / blockDim.x;
  const int begin = threadIdx.x * share;
  const int end = min(begin + share, grouping.experts);
  const auto tiles_of = [&](int rows) {
    return rows <= grouping.tile_rows ? min(rows, 1) : (rows - 1) / grouping.tile_rows + 1;
  };
  Totals own{};
#pragma unroll 1
  for (int expert = begin; expert < end; ++expert) {
    const int rows = counts.earlier[expert] + counts.rest[expert];
    own = {own.rows + rows, own.tiles + tiles_of(rows), own.touched + min(rows, 1)};
  }
  const Totals all = sum_over_block(own);
#pragma unroll 1
  for (int expert = begin; expert < end; ++expert) {
    const int rows = counts.earlier[expert] + counts.rest[expert];
    counts.earlier[expert] += own.rows;
    const int tiles = tiles_of(rows);
    const int height =
        tiles > 1 ? even_tile_rows(rows, grouping.tile_rows, grouping.tile_unit) : rows;
#pragma unroll 1
    for (int i = 0; stores && i < tiles; ++i) {
      grouping.tiles[own.tiles++] = {expert, own.rows + i * height, min(height, rows - i * height),
                                     tiles - 1};
    }
    own.rows += rows;
  }
  if (!stores) return;
#pragma unroll 1
  for (int i = all.tiles + threadIdx.x; i < grouping.max_tiles; i += blockDim.x)
    grouping.tiles[i] = {};
  if (threadIdx.x < 4) grouping.claimed[threadIdx.x] = 0;
  if (threadIdx.x == 0) *grouping.touched = all.touched;
  if (threadIdx.x == 0) *grouping.used_tiles = all.tiles;
}

// The index among this rank's experts, or -1.
__device__ inline int held_expert(const ExpertGrouping& grouping, int choice) {
  const int expert = choice - grouping.first_expert;
  return expert >= 0 && expert < grouping.experts ? expert : -1;
}

// The block's own choices start at `begin`. kAtOnce loads are in flight together.
template <int kAtOnce>
__device__ void count(const ExpertGrouping& grouping, const int32_t* choices, int begin,
                      Counts& counts) {
  const int end = grouping.rows * grouping.top_k;
#pragma unroll 1
  for (int first = threadIdx.x; first < end; first += kAtOnce * blockDim.x) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = first + i * blockDim.x;
      experts[i] = index < end ? held_expert(grouping, choices[index]) : -1;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      int* counters = first + i * blockDim.x < begin ? counts.earlier : counts.rest;
      if (experts[i] >= 0) atomicAdd(counters + experts[i], 1);
    }
  }
}

// Each block counts all the choices, and places those from `begin` to `end`. The whole block calls
// this. It starts with a barrier, so `choices` may be the block's own work.
template <int kAtOnce>
__device__ void group(const ExpertGrouping& grouping, const int32_t* choices, int begin, int end) {
  __shared__ Counts counts;
  for (int i = threadIdx.x; i < grouping.experts; i += blockDim.x) {
    counts.earlier[i] = counts.rest[i] = 0;
  }
  __syncthreads();
  count<kAtOnce>(grouping, choices, begin, counts);
  __syncthreads();
  cut_tiles(grouping, counts);
  __syncthreads();
#pragma unroll 1
  for (int index = begin + threadIdx.x; index < end; index += blockDim.x) {
    const int expert = held_expert(grouping, choices[index]);
    const int place = expert >= 0 ? atomicAdd(&counts.earlier[expert], 1) : -1;
    grouping.places[index] = place;
    if (expert >= 0) grouping.source_rows[place] = index / grouping.top_k;
  }
}

// What group() does, for a lone row whose choice j is in lane j. Its experts are distinct, so each
// gets a tile, and nothing needs counting.
__device__ inline void group_one_row(const ExpertGrouping& grouping, int choice) {
  const int expert = lane() < grouping.top_k ? held_expert(grouping, choice) : -1;
  const unsigned held = __ballot_sync(kWholeWarp, expert >= 0);
  const int place = __popc(held & ((1U << lane()) - 1));
  if (lane() < grouping.top_k) grouping.places[lane()] = expert >= 0 ? place : -1;
  if (expert >= 0) {
    grouping.tiles[place] = {expert, place, 1, 0};
    grouping.source_rows[place] = 0;
  }
  if (lane() >= __popc(held) && lane() < grouping.max_tiles) grouping.tiles[lane()] = {};
  if (lane() < 4) grouping.claimed[lane()] = 0;
  if (lane() == 0) *grouping.touched = *grouping.used_tiles = __popc(held);
}

}  // namespace lockstep::cuda::moe
