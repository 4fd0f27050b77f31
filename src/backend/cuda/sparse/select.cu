#include "backend/cuda/launch.cuh"
#include "backend/cuda/sparse/stages.h"
#include "base/range.h"

// One block selects for one token. A score and its position make up a rank that no other position
// shares, and histograms raise a floor under the ranks, a digit at a time, until exactly top_k are
// left. As soon as those left fit into shared memory, which usually takes one histogram, the rest
// of the work happens there. A bitmap then puts the chosen positions in order.
namespace lockstep::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kBatch = 32;
constexpr int kDigitBits = 12;
constexpr int kBins = 1 << kDigitBits;

using Rank = uint64_t;

__device__ Rank rank_of(float score, int position) {
  const int bits = __float_as_int(__fadd_rn(score, 0));  // Minus zero ties with zero.
  const uint32_t ordered = bits ^ (bits >> 31 | 0x80000000U);
  return Rank{ordered} << 32 | ~static_cast<uint32_t>(position);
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
  __device__ Selector(const float* scores, int visible, int top_k, Shared& shared)
      : scores_(scores),
        visible_(visible),
        top_k_(top_k),
        shared_(shared),
        excess_(visible - top_k) {}

  __device__ void select(int32_t* selection) {
    uint32_t* chosen = reinterpret_cast<uint32_t*>(&shared_ + 1);
    const int words = (visible_ + 31) / 32;
    for (int i = threadIdx.x; i < words; i += kThreads) chosen[i] = 0;
    if (threadIdx.x == 0) shared_.candidate_count = 0;
    __syncthreads();

    const auto every_position = [&](auto visit) { for_each_position(visit); };
    // Apart from the loop, the first digit takes much less arithmetic.
    raise_floor(every_position);
    while (top_k_ + excess_ > kMostSelected) raise_floor(every_position);
    collect_candidates();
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

  // Calls visit(i, rank) for each position, and end_batch(first) after each batch.
  template <class Visit, class EndBatch>
  __device__ void scan(Visit visit, EndBatch end_batch) const {
    int first = 4 * threadIdx.x;
    for (; position_of(first, kBatch - 1) < visible_; first += kBatch * kThreads) {
      scan_batch(first, visit, [](int) { return true; });
      end_batch(first);
    }
    scan_batch(first, visit, [&](int position) { return position < visible_; });
    end_batch(first);
  }

  template <class Visit, class IsVisible>
  __device__ void scan_batch(int first, Visit visit, IsVisible is_visible) const {
    alignas(16) float scores[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; i += 4) {
      const int position = position_of(first, i);
      if (!is_visible(position)) continue;
      *reinterpret_cast<float4*>(&scores[i]) = *reinterpret_cast<const float4*>(scores_ + position);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int position = position_of(first, i);
      if (is_visible(position)) visit(i, rank_of(scores[i], position));
    }
  }

  template <class Visit>
  __device__ void for_each_position(Visit visit) const {
    scan([&](int /*i*/, Rank rank) { visit(rank); }, [](int /*first*/) {});
  }

  // Few positions pass, so it is quicker to note which, and then to read their scores again.
  __device__ void collect_candidates() const {
    uint32_t passed = 0;
    scan([&](int i, Rank rank) { passed |= rank >= floor_ ? 1U << i : 0; },
         [&](int first) {
           if (passed == 0) return;
           Rank* next = shared_.candidates + atomicAdd(&shared_.candidate_count, __popc(passed));
           for (; passed != 0; passed &= passed - 1)
             *next++ = position_of(first, __ffs(passed) - 1);
         });
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < shared_.candidate_count; i += kThreads) {
      const auto position = static_cast<int>(shared_.candidates[i]);
      shared_.candidates[i] = rank_of(__ldcg(scores_ + position), position);
    }
  }

  template <class Visit>
  __device__ void for_each_candidate(Visit visit) const {
    for (int i = threadIdx.x; i < shared_.candidate_count; i += kThreads)
      visit(shared_.candidates[i]);
  }

  // The sum of `own` over the threads before this one. A barrier must lie between two calls.
  __device__ int sum_before(int own) const {
    const int warp = threadIdx.x / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    const int running = warp_running_sum(own);
    if (lane == kWarpSize - 1) shared_.warp_totals[warp] = running;
    __syncthreads();
    return running - own +
           __reduce_add_sync(kWholeWarp, lane < warp ? shared_.warp_totals[lane] : 0);
  }

  // Settles the floor's next digit: it drops as many whole bins as the excess allows.
  template <class ForEach>
  __device__ void raise_floor(ForEach for_each) {
    constexpr int kOwn = kBins / kThreads;
    shift_ = max(shift_ - kDigitBits, 0);
    for (int i = threadIdx.x; i < kBins; i += kThreads) shared_.bins[i] = 0;
    __syncthreads();
    for_each([&](Rank rank) {
      const Rank bin = (rank - floor_) >> shift_;
      if (rank >= floor_ && bin < kBins) atomicAdd(&shared_.bins[bin], 1);
    });
    __syncthreads();

    int counts[kOwn];
    int total = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) total += counts[i] = shared_.bins[threadIdx.x * kOwn + i];
    int below = sum_before(total);
#pragma unroll
    for (int i = 0; i < kOwn; below += counts[i++]) {
      if (below > excess_ || below + counts[i] <= excess_) continue;
      shared_.cut_bin = threadIdx.x * kOwn + i;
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
  Shared& shared_;
  Rank floor_ = 0;
  int shift_ = 64;  // How many of the floor's bits are still open.
  int excess_;      // The ranks from the floor up, less top_k.
};

__global__ __launch_bounds__(kThreads,
                             2) void select_kernel(const ScoredRun run, const DeviceBatch batch,
                                                   int32_t* selection, int top_k, Stamp stamp) {
  extern __shared__ __align__(16) char memory[];
  let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int visible = visible_positions(batch, run.first_row + row);
  enter_op(stamp);
  if (visible <= top_k) return;
  Selector(run.scores + row * run.stride, visible, top_k, *reinterpret_cast<Shared*>(memory))
      .select(selection + (run.first_row + row) * top_k);
}

}  // namespace

void select_positions(const Context& context, const op::Indexer& op, const ScoredRun& run) {
  const int shared_bytes = sizeof(Shared) + run.stride / 8;
  launch(context, select_kernel, {dim3(run.rows), dim3(kThreads), shared_bytes}, run,
         context.device_batch, context.data<int32_t>(op.selection), context.cols(op.selection),
         context.stamp);
}

}  // namespace lockstep::cuda
