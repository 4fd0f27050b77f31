#pragma once

#include <algorithm>

#include "backend/cuda/gemm/work.cuh"

// How the blocks of a persistent product divide its items, as in Stream-K. The items that would be
// left for a last, partly empty round are laid end to end and cut along k into equal shares, at
// most one for each block. Those come first, and whole items follow.
//
// Where a step takes longer for more rows, and the experts are few, blocks with equally many steps
// would end far apart. Then all items are laid end to end, and cut into shares of equal cost.
namespace lockstep::cuda {

// Consecutive steps along k of one item.
struct Share {
  WorkItem work;
  int first_step;
  int steps;  // May be 0.
  // If several blocks have a part of the item:
  int order;  // Small, and larger for each later such item.
  int first_block;
  int parts;
};

// The host works out all that it can, since a decode step waits for the first share.
class Sharing {
 public:
  static constexpr int kMostBlocks = 256;

  // `most_slots` is 0 if items must stay whole. Adding up the parts costs about as much as
  // `least_steps`. Unless `idle_cost` is 0, a step costs that, and 1 for each of its rows.
  Sharing(const Context& context, int steps, int least_steps, int most_slots, int idle_cost = 0)
      : blocks_(std::min(context.multiprocessors, kMostBlocks)),
        steps_(steps),
        least_steps_(least_steps),
        idle_cost_(2 * blocks() <= most_slots ? idle_cost : 0) {
    for (int left = 0; left < blocks() && left + blocks() <= most_slots; ++left) {
      const int even = std::max<int>(least_steps, ceil_div(left * steps, blocks()));
      // A share that divides an item spares its block a second part, and so may be a bit longer.
      const int most = even + least_steps * 3 / 2;
      int share = even;
      while (share <= most && steps % share != 0) ++share;
      if (std::min(share, most) + least_steps > steps) continue;
      cuts_[left] = static_cast<uint16_t>(share > most ? even : share);
    }
  }

  constexpr int blocks() const { return blocks_.value(); }

  // Whether so many items are shared out by_cost(), and not by_steps().
  __device__ bool weighs(const WorkList& list, int items) const {
    return idle_cost_ > 0 && items <= kWarpSize * list.tile_items.value() &&
           list.dense_items % list.tile_items == 0;
  }

  // This block's share of that number, among so many items. Past its last, they have no steps.
  __device__ Share by_steps(const WorkList& list, int items, int index) const {
    const int cut = cuts_[items % blocks_];
    const int cut_items = cut > 0 ? items % blocks_ : 0;
    const bool whole = index >= kCutShares;
    const int begin = blockIdx.x * cut;
    const int item =
        whole ? cut_items + (index - kCutShares) * blocks() + blockIdx.x : begin / steps_ + index;
    const int steps = steps_.value();
    const int start = item * steps;
    const int first_step = whole ? 0 : max(begin - start, 0);
    const int end_step = whole ? steps : min(begin + cut - start, steps);
    if (item >= (whole ? items : cut_items) || end_step <= first_step) return {};
    // Floats hold these small quotients exactly.
    const auto block_of = [&](int step) { return static_cast<int>(__fdividef(step + 0.5F, cut)); };
    const int parts = whole ? 1 : block_of(start + steps - 1) - block_of(start) + 1;
    return {list[item], first_step, end_step - first_step, item, block_of(start), parts};
  }

  // by_steps() gives no block more.
  __device__ int most_shares(int items) const { return kCutShares + items / blocks_ + 1; }

  // The steps of all items lie end to end, each as long as it costs, and every block takes those
  // that begin in its quota. The whole warp calls it, and lane i weighs the items of tile i. It
  // sets `count` to the number of this block's shares.
  __device__ Share by_cost(const WorkList& list, int index, int& count) const {
    const int tile_items = list.tile_items.value();
    const unsigned steps = steps_.value();
    const unsigned tile_steps = tile_items * steps;
    const int rows = list[lane() * tile_items].rows;
    const unsigned own_cost = rows > 0 ? idle_cost_ + round_up(rows, 8) : 0;  // Of a step.
    const unsigned own_end = warp_running_sum(own_cost) * tile_steps;
    const unsigned own_start = own_end - own_cost * tile_steps;
    const unsigned total = __shfl_sync(kWholeWarp, own_end, kWarpSize - 1);
    const unsigned quota = max(static_cast<int>(total + blocks() - 1) / blocks_,
                               least_steps_ * __reduce_max_sync(kWholeWarp, own_cost));
    const unsigned begin = blockIdx.x * quota;
    const unsigned end = min(begin + quota, total);
    count = 0;
    if (begin >= end) return {};
    const auto item_at = [&](unsigned place) {
      const int own = lane() * tile_items + (place - own_start) / max(own_cost * steps, 1U);
      return __reduce_max_sync(kWholeWarp, own_start <= place && place < own_end ? own : 0);
    };
    const int first_item = item_at(begin);
    const int last_item = item_at(end - 1);
    count = last_item - first_item + 1;
    // The two that may be cut come first.
    const int item = index == 1 ? last_item : min(first_item + max(index - 1, 0), last_item);
    const int tile = item / list.tile_items;
    const unsigned cost = __shfl_sync(kWholeWarp, own_cost, tile);
    const unsigned start =
        __shfl_sync(kWholeWarp, own_start, tile) + (item - tile * tile_items) * steps * cost;
    const auto steps_before = [&](unsigned place) -> int {
      return min((max(place, start) - start + cost - 1) / cost, steps);
    };
    const int first_block = start / quota;
    const int last_block = (start + (steps - 1) * cost) / quota;
    return {list[item],  steps_before(begin), steps_before(end) - steps_before(begin),
            first_block, first_block,         last_block - first_block + 1};
  }

 private:
  static constexpr int kCutShares = 2;  // Of a block, at most.

  Divisor blocks_;
  Divisor steps_;  // Of an item.
  int least_steps_;
  int idle_cost_;
  // By the items left for the last round: the steps that each block has of them, or 0 to cut none.
  uint16_t cuts_[kMostBlocks] = {};
};

// A warp calls visit(share, own, owns) for each of its block's shares. `share` has only its work
// and its steps. The lanes look up 32 shares at a time, and `own` is the whole one in the lane that
// `owns` it. The plan has a `list` and a `sharing`.
template <bool kMayWeigh = false, class Plan, class Visit>
__device__ void for_shares(const Plan& plan, Visit visit) {
  const WorkList& list = plan.list;
  const int items = list.items_with(list.gemm.max_tiles > 0 ? __ldcg(list.gemm.used_tiles) : 0);
  const bool weighs = kMayWeigh && plan.sharing.weighs(list, items);
  Share own;
#pragma unroll 1
  for (int index = 0, count = plan.sharing.most_shares(items); index < count; ++index) {
    const int owner = index % kWarpSize;
    if (owner == 0) {
      own = weighs ? plan.sharing.by_cost(list, index + lane(), count)
                   : plan.sharing.by_steps(list, items, index + lane());
    }
    const auto get = [&](int value) { return __shfl_sync(kWholeWarp, value, owner); };
    if (get(own.steps) == 0) continue;
    const WorkItem& work = own.work;
    const Share share{{get(work.rows), get(work.first_row), get(work.first_col),
                       get(work.weight_row), get(work.routed) != 0, get(work.alone) != 0},
                      get(own.first_step),
                      get(own.steps)};
    visit(share, own, lane() == owner);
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
  asm volatile("" : "+r"(warp));  // Or the compiler keeps a register for each height of tile.
  const auto place_of = [&](int block) {
    // No two parts have the same sum of block and order.
    std::byte* slot = workspace.memory + (block + share.order) * kSlotBytes;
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
                 : "l"(workspace.counters + share.order * kWarps + warp), "r"(share.parts - 1)
                 : "memory");
  }
  __syncwarp();
  if (__shfl_sync(kWholeWarp, earlier, 0) != share.parts - 1) return false;
  constexpr int kAtOnce = kBlocks < 8 ? 8 / kBlocks : kBlocks == 8 ? 2 : 1;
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
