#include <algorithm>
#include <bit>

#include "backend/cuda/cluster.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/sparse/stages.h"
#include "base/range.h"

// Radix selection of each token's top_k positions. A score and its position make up a rank that no
// other position shares, and histograms raise a floor under the ranks, 12 bits at a time, until
// exactly top_k are left. As soon as those left fit into shared memory, which usually takes one
// histogram, the rest of the work happens there. A bitmap then puts the chosen positions in order.
//   Tiles: a block takes one token, and a thread 32 scores at a time. With few tokens and many
//          positions, up to eight blocks of a cluster share the passes over all positions, and hand
//          the first their candidates.
//   Warps: 16, all alike.
//   Bound: shared-memory atomics, and the two passes over the scores.
namespace lockstep::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kBatch = 32;
constexpr int kDigitBits = 12;
constexpr int kBins = 1 << kDigitBits;
constexpr int kOwnBins = kBins / kThreads;
constexpr int kMostBlocks = 8;
constexpr int kMostPositionsAlone = kBatch * kThreads;

using Rank = uint64_t;

__device__ Rank rank_of(float score, int position) {
  return Rank{ordinal_of(score)} << 32 | ~static_cast<uint32_t>(position);
}

// A bit for each position follows it.
struct Shared {
  Rank candidates[kMostSelected];
  int bins[kBins];
  int warp_totals[kThreads / kWarpSize];
  int candidate_count;
  int cut_bin;
  int dropped;
};

class Selector {
 public:
  // This is block `block` of the `blocks` that work on the token.
  __device__ Selector(const float* scores, int visible, int top_k, int block, int blocks,
                      Shared& shared)
      : scores_(scores),
        visible_(visible),
        top_k_(top_k),
        block_(block),
        blocks_(blocks),
        shared_(shared),
        excess_(visible - top_k) {
    const int each = (visible + 4 * blocks - 1) / (4 * blocks) * 4;
    begin_ = block * each;
    end_ = min(begin_ + each, visible);
  }

  __device__ void select(int32_t* selection) {
    uint32_t* chosen = reinterpret_cast<uint32_t*>(&shared_ + 1);
    const int words = (visible_ + 31) / 32;
    for (int i = threadIdx.x; i < words; i += kThreads) chosen[i] = 0;
    if (threadIdx.x == 0) shared_.candidate_count = 0;
    __syncthreads();

    const auto every_position = [&](auto visit) {
      for_each_position(visit);
      if (blocks_ > 1) pool_bins();
    };
    // Apart from the loop, the first digit takes much less arithmetic.
    raise_floor(every_position);
    while (top_k_ + excess_ > kMostSelected) raise_floor(every_position);
    collect_candidates();
    if (blocks_ > 1) pool_candidates();
    if (block_ > 0) return;
    __syncthreads();
    while (excess_ > 0) raise_floor([&](auto visit) { for_each_candidate(visit); });
    for_each_candidate([&](Rank rank) {
      const uint32_t position = ~static_cast<uint32_t>(rank);
      if (rank >= floor_) atomicOr(&chosen[position / 32], 1U << position % 32);
    });
    __syncthreads();
    list(chosen, words, selection);
  }

 private:
  // A thread reads kBatch scores at a time. Score i of the batch from `first` on is at:
  static __device__ int position_of(int first, int i) {
    return first + i / 4 * 4 * kThreads + i % 4;
  }

  // Calls visit(i, rank) for each position of this block, and end_batch(first) after each batch.
  template <class Visit, class EndBatch>
  __device__ void scan(Visit visit, EndBatch end_batch) const {
    int first = begin_ + 4 * threadIdx.x;
    for (; position_of(first, kBatch - 1) < end_; first += kBatch * kThreads) {
      scan_batch(first, visit, [](int) { return true; });
      end_batch(first);
    }
    scan_batch(first, visit, [&](int position) { return position < end_; });
    end_batch(first);
  }

  template <class Visit, class IsVisible>
  __device__ void scan_batch(int first, Visit visit, IsVisible is_visible) const {
    alignas(16) float scores[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; i += 4) {
      const int position = position_of(first, i);
      if (!is_visible(position)) break;
      *reinterpret_cast<float4*>(&scores[i]) = *reinterpret_cast<const float4*>(scores_ + position);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int position = position_of(first, i);
      if (!is_visible(position)) break;
      visit(i, rank_of(scores[i], position));
    }
  }

  template <class Visit>
  __device__ void for_each_position(Visit visit) const {
    scan([&](int /*i*/, Rank rank) { visit(rank); }, [](int /*first*/) {});
  }

  // Few positions pass, so it is quicker to note which, and then to read their scores again.
  __device__ void collect_candidates() {
    uint32_t passed = 0;
    scan([&](int i, Rank rank) { passed |= rank >= floor_ ? 1U << i : 0; },
         [&](int first) {
           if (passed == 0) return;
           Rank* next = shared_.candidates + atomicAdd(&shared_.candidate_count, __popc(passed));
           for (; passed != 0; passed &= passed - 1)
             *next++ = position_of(first, __ffs(passed) - 1);
         });
    __syncthreads();
    candidates_ = shared_.candidate_count;
#pragma unroll 4
    for (int i = threadIdx.x; i < candidates_; i += kThreads) {
      const auto position = static_cast<int>(shared_.candidates[i]);
      shared_.candidates[i] = rank_of(__ldcg(scores_ + position), position);
    }
  }

  // Gives every block the sum of all their histograms. Most bins are empty.
  __device__ void pool_bins() const {
    __syncthreads();
    int counts[kOwnBins];
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) counts[i] = shared_.bins[i * kThreads + threadIdx.x];
    sync_cluster();
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) {
#pragma unroll 1
      for (int other = 1; counts[i] > 0 && other < blocks_; ++other) {
        int& bin = shared_.bins[i * kThreads + threadIdx.x];
        atomicAdd(&in_block(bin, block_ ^ other), counts[i]);
      }
    }
    sync_cluster();
  }

  // Puts the other blocks' candidates after those of the first.
  __device__ void pool_candidates() {
    sync_cluster();
    const int count = lane() < blocks_ ? in_block(shared_.candidate_count, lane()) : 0;
    const int before = __reduce_add_sync(kWholeWarp, lane() < block_ ? count : 0);
    for (int i = threadIdx.x; block_ > 0 && i < candidates_; i += kThreads) {
      in_block(shared_.candidates[before + i], 0) = shared_.candidates[i];
    }
    candidates_ = __reduce_add_sync(kWholeWarp, count);
    sync_cluster();
  }

  template <class Visit>
  __device__ void for_each_candidate(Visit visit) const {
    for (int i = threadIdx.x; i < candidates_; i += kThreads) visit(shared_.candidates[i]);
  }

  // The sum of `own` over the threads before this one. A barrier must lie between two calls.
  __device__ int sum_before(int own) const {
    const int warp = threadIdx.x / kWarpSize;
    const int running = warp_running_sum(own);
    if (lane() == kWarpSize - 1) shared_.warp_totals[warp] = running;
    __syncthreads();
    return running - own +
           __reduce_add_sync(kWholeWarp, lane() < warp ? shared_.warp_totals[lane()] : 0);
  }

  // Settles the floor's next digit: it drops as many whole bins as the excess allows.
  template <class ForEach>
  __device__ void raise_floor(ForEach for_each) {
    shift_ = max(shift_ - kDigitBits, 0);
    for (int i = threadIdx.x; i < kBins; i += kThreads) shared_.bins[i] = 0;
    __syncthreads();
    for_each([&](Rank rank) {
      const Rank bin = (rank - floor_) >> shift_;
      if (rank >= floor_ && bin < kBins) atomicAdd(&shared_.bins[bin], 1);
    });
    __syncthreads();

    int counts[kOwnBins];
    int total = 0;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i)
      total += counts[i] = shared_.bins[threadIdx.x * kOwnBins + i];
    int below = sum_before(total);
#pragma unroll
    for (int i = 0; i < kOwnBins; below += counts[i++]) {
      if (below > excess_ || below + counts[i] <= excess_) continue;
      shared_.cut_bin = threadIdx.x * kOwnBins + i;
      shared_.dropped = below;
    }
    __syncthreads();
    floor_ += static_cast<Rank>(shared_.cut_bin) << shift_;
    excess_ -= shared_.dropped;
  }

  __device__ void list(const uint32_t* chosen, int words, int32_t* selection) const {
    const int each = (words + kThreads - 1) / kThreads;
    const int begin = threadIdx.x * each;
    const int end = min(begin + each, words);
    int count = 0;
    for (int i = begin; i < end; ++i) count += __popc(chosen[i]);
    selection += sum_before(count);
    for (int i = begin; i < end; ++i) {
      for (uint32_t bits = chosen[i]; bits != 0; bits &= bits - 1) {
        *selection++ = 32 * i + __ffs(bits) - 1;
      }
    }
  }

  const float* scores_;
  int visible_;
  int top_k_;
  int block_;
  int blocks_;  // A power of two.
  int begin_;   // Of this block's positions.
  int end_;
  Shared& shared_;
  int candidates_ = 0;
  Rank floor_ = 0;
  int shift_ = 64;  // How many of the floor's bits are still open.
  int excess_;      // The ranks from the floor up, less top_k.
};

// A cluster of `cluster_blocks` takes each token.
__global__ __launch_bounds__(kThreads, 2) void select_kernel(const ScoredRun run,
                                                             const DeviceBatch batch,
                                                             int32_t* selection, int top_k,
                                                             int cluster_blocks, Stamp stamp) {
  extern __shared__ __align__(16) char memory[];
  let_next_kernel_start();
  const int64_t row = blockIdx.x / cluster_blocks;
  const int visible = visible_positions(batch, run.first_row + row, run.shift);
  enter_op(stamp);
  const int block = blockIdx.x % cluster_blocks;
  const int blocks = visible > kMostPositionsAlone ? cluster_blocks : 1;
  if (visible <= top_k || block >= blocks) return;
  Selector(run.scores + row * run.stride, visible, top_k, block, blocks,
           *reinterpret_cast<Shared*>(memory))
      .select(selection + (run.first_row + row) * top_k);
}

}  // namespace

void select_positions(const Context& context, const Search& search, const ScoredRun& run) {
  const int shared_bytes = sizeof(Shared) + run.stride / 8;
  int blocks = 1;
  if (context.generation >= kHopper && run.stride > kMostPositionsAlone) {
    blocks =
        std::bit_floor<unsigned>(std::clamp(context.multiprocessors / run.rows, 1, kMostBlocks));
  }
  launch(context, select_kernel, {dim3(blocks * run.rows), dim3(kThreads), shared_bytes, blocks},
         run, context.device_batch, context.data<int32_t>(search.selection),
         context.cols(search.selection), blocks, context.stamp);
}

}  // namespace lockstep::cuda
