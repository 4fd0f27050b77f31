#pragma once

#include <algorithm>

#include "backend/cuda/gemm/work.cuh"

// How the blocks of a persistent product divide its items, as in Stream-K. The items that would be
// left for a last, partly empty round are laid end to end and cut along k into equal shares, at
// most one for each block. Those come first, and whole items follow.
namespace lockstep::cuda {

// Consecutive steps along k of one item.
struct Share {
  WorkItem work;
  int first_step;
  int steps;  // May be 0.
  // If several blocks have a part of the item:
  int item;
  int first_block;
  int parts;
};

class Shares {
 public:
  // `most_slots` is 0 if items must stay whole. Adding up the parts costs about as much as
  // `least_steps`.
  __device__ Shares(int items, int steps, int least_steps, int most_slots)
      : items_(items), steps_(steps) {
    const int left = items % gridDim.x;
    const int even = max(least_steps, (left * steps + gridDim.x - 1) / gridDim.x);
    // A share that divides an item spares its block a second part, which is worth some more steps.
    const int most = even + least_steps * 3 / 2;
    share_ = even;
    while (share_ <= most && steps % share_ != 0) ++share_;
    const bool pays = min(share_, most) + least_steps <= steps;
    if (share_ > most) share_ = even;
    cut_items_ = pays && left + gridDim.x <= most_slots ? left : 0;
  }

  // This block's.
  __device__ int count() const {
    return kCutShares + (items_ - cut_items_ + gridDim.x - 1 - blockIdx.x) / gridDim.x;
  }

  __device__ Share get(const WorkList& list, int index) const {
    Share share{.first_step = 0, .steps = steps_, .parts = 1};
    if (index >= kCutShares) {
      share.item = cut_items_ + (index - kCutShares) * gridDim.x + blockIdx.x;
    } else {
      const int begin = blockIdx.x * share_;
      share.item = begin / steps_ + index;
      const int start = share.item * steps_;
      share.first_step = max(begin - start, 0);
      share.steps = min(begin + share_ - start, steps_) - share.first_step;
      share.first_block = start / share_;
      share.parts = (start + steps_ - 1) / share_ - share.first_block + 1;
    }
    if (share.item >= (index < kCutShares ? cut_items_ : items_) || share.steps <= 0) return {};
    share.work = list[share.item];
    return share;
  }

 private:
  static constexpr int kCutShares = 2;  // A block's cut is shorter than an item.

  int items_;
  int steps_;  // Of an item.
  int share_;  // The steps that each block has of the cut items.
  int cut_items_;
};

// A warp calls visit(share, own, owns) for each of its block's shares. `share` has only its work
// and its steps. The lanes look up 32 shares at a time, and `own` is the whole one in the lane that
// `owns` it. The plan has a `list`, and `steps`, `least_steps` and `slots` as for Shares.
template <class Plan, class Visit>
__device__ void for_shares(const Plan& plan, Visit visit) {
  const WorkList& list = plan.list;
  const int tiles = list.gemm.max_tiles > 0 ? __ldcg(list.gemm.used_tiles) : 0;
  const Shares shares(list.dense_items + tiles * list.items_per_tile, plan.steps, plan.least_steps,
                      plan.slots);
  Share own;
#pragma unroll 1
  for (int index = 0, count = shares.count(); index < count; ++index) {
    const int owner = index % kWarpSize;
    if (owner == 0) own = shares.get(list, index + lane());
    const auto get = [&](int value) { return __shfl_sync(kWholeWarp, value, owner); };
    const WorkItem& work = own.work;
    const Share share{{get(work.rows), get(work.first_row), get(work.first_col),
                       get(work.weight_row), get(work.routed) != 0, get(work.alone) != 0},
                      get(own.first_step),
                      get(own.steps)};
    if (share.steps > 0) visit(share, own, lane() == owner);
  }
}

// How many parts' sums add_parts() has room for. At most half of them begin an item.
constexpr int slots_in_workspace(int warps, int slot_bytes) {
  return std::min(Workspace::kBytes / slot_bytes, 2 * Workspace::kCounters / warps);
}

// One warp of kWarps leaves its sums of a part in the workspace. If it is the last to do so, it
// gets the sums of all parts, added in their order, and returns true. So no block waits for
// another.
template <int kWarps, int kSlotBytes, int kBlocks>
__device__ bool add_parts(float (&sums)[kBlocks][4], const Share& share, const Workspace& workspace,
                          int warp) {
  const auto place_of = [&](int block) {
    // No two parts have the same sum of block and item.
    std::byte* slot = workspace.memory + (block + share.item) * kSlotBytes;
    float4* place = reinterpret_cast<float4*>(slot) + warp * kBlocks * kWarpSize + lane();
    asm volatile("" : "+l"(place));  // Or the compiler keeps every offset from it in a register.
    return place;
  };
  float4* own = place_of(blockIdx.x);
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    own[i * kWarpSize] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    for (float& sum : sums[i]) sum = 0;
  }
  __syncwarp();
  uint32_t earlier = 0;
  if (lane() == 0) {
    // The last one's increment wraps around to 0.
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(workspace.counters + share.item * kWarps + warp), "r"(share.parts - 1)
                 : "memory");
  }
  __syncwarp();
  if (__shfl_sync(kWholeWarp, earlier, 0) != share.parts - 1) return false;
  constexpr int kAtOnce = kBlocks < 8 ? 8 / kBlocks : 1;
#pragma unroll 1
  for (int first = 0; first < share.parts; first += kAtOnce) {
#pragma unroll
    for (int next = 0; next < kAtOnce; ++next) {
      const int part = first + next;
      const float4* from = place_of(share.first_block + part);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const float4 four =
            kAtOnce == 1 || part < share.parts ? __ldcg(from + i * kWarpSize) : float4{};
        sums[i][0] += four.x;
        sums[i][1] += four.y;
        sums[i][2] += four.z;
        sums[i][3] += four.w;
      }
    }
  }
  return true;
}

}  // namespace lockstep::cuda
