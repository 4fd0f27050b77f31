#include "backend/cuda/moe/routing.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "backend/cuda/cluster.cuh"
#include "backend/cuda/gemm/small/small.h"
#include "backend/cuda/hopper.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/moe/grouping.cuh"
#include "backend/cuda/send.cuh"
#include "base/range.h"

// Chooses each row's experts from the router's logits, and groups the choices into tiles by expert.
// With few rows one cluster does both: its blocks share the rows, and the first one groups.
//   Tiles: a warp chooses for one row, with its experts spread over the lanes. Each grouping block
//          counts all choices, and places its own share of them.
//   Warps: when grouping, all count, cut the tiles of some experts each, and place.
//   Bound: latency: a chain of warp reductions, then four barriers.
namespace lockstep::cuda {
namespace {

constexpr int kMaxChoosingThreads = kMaxBlockRouteRows * kWarpSize;
constexpr int kMaxThreads = 1024;

// Keys order as their values do. NaN ranks below every number, and kOut below that.
constexpr uint32_t kOut = 0;

__device__ uint32_t key_of(float value) {
  const uint32_t ordinal = ordinal_of(value);
  return isnan(value) ? kOut + 1 : ordinal;
}

struct alignas(8) Best {
  uint32_t key;
  int index;
};

// Removes the warp's largest key, the first on a tie. keys[i] of a lane has index 32i + lane.
template <int kCount>
__device__ Best take_best(uint32_t (&keys)[kCount]) {
  Best own{keys[0], lane()};
#pragma unroll
  for (int i = 1; i < kCount; ++i) {
    if (keys[i] > own.key) own = {keys[i], i * kWarpSize + lane()};
  }
  const uint32_t key = __reduce_max_sync(kWholeWarp, own.key);
  const int index = __reduce_min_sync(kWholeWarp, own.key == key ? own.index : INT_MAX);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i * kWarpSize + lane() == index) keys[i] = kOut;
  }
  return {key, index};
}

// How many lanes come before this one: those with a larger key, or on a tie with a lower number.
// From `lanes` on, keys are kOut.
__device__ int rank_in_warp(uint32_t key, int lanes) {
  constexpr int kAtOnce = 8;
  int rank = 0;
#pragma unroll 1
  for (int first = 0; first < lanes; first += kAtOnce) {
#pragma unroll
    for (int other = first; other < first + kAtOnce; ++other) {
      const uint32_t theirs = __shfl_sync(kWholeWarp, key, other);
      rank += (theirs > key) | ((theirs == key) & (other < lane()));
    }
  }
  return rank;
}

// The compiler would branch around a plain store.
__device__ void store_if(bool wanted, uint32_t address, Best best) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.v2.b32 [%1], {%2, %3}; }" ::"r"(
                   int{wanted}),
               "r"(address), "r"(best.key), "r"(best.index)
               : "memory");
}

// Lane j returns the index of the best key but j, for j < count. Only keys that reach the count-th
// best of the lanes' largest can be among those, and they are seldom more than one for each lane.
template <int kCount>
__device__ int sort_best(uint32_t (&keys)[kCount], int count) {
  __shared__ Best all_candidates[kMaxChoosingThreads / kWarpSize][kWarpSize];
  Best* candidates = all_candidates[threadIdx.x / kWarpSize];
  uint32_t largest = kOut;
  for (const uint32_t key : keys) largest = max(largest, key);
  uint32_t least = kOut;
#pragma unroll 2
  for (int i = 0; i < count; ++i) {
    least = __reduce_max_sync(kWholeWarp, largest);
    if (largest == least) largest = kOut;
  }
  least = max(least, kOut + 1);
  int found = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const bool reaches = keys[i] >= least;
    const unsigned lanes = __ballot_sync(kWholeWarp, reaches);
    const int place = found + __popc(lanes & ((1U << lane()) - 1));
    store_if(reaches & (place < kWarpSize), shared_address(candidates) + place * sizeof(Best),
             {keys[i], i * kWarpSize + lane()});
    found += __popc(lanes);
  }
  __syncwarp();
  if (found <= kWarpSize) {
    const Best own = lane() < found ? candidates[lane()] : Best{};
    const int rank = rank_in_warp(own.key, found);
    __syncwarp();
    if (lane() < found) candidates[rank].index = own.index;
    __syncwarp();
    return lane() < min(count, found) ? candidates[lane()].index : 0;
  }
  int choice = 0;
#pragma unroll 1
  for (int j = 0; j < count; ++j) {
    const int best = take_best(keys).index;
    if (lane() == j) choice = best;
  }
  return choice;
}

// Lane g returns the key of group g, where keys[i] belongs to groups[i].
template <int kCount>
__device__ uint32_t rank_groups(const op::Route& op, const uint32_t (&keys)[kCount],
                                const int (&groups)[kCount]) {
  uint32_t key = kOut;
  for (int group = 0; group < op.groups; ++group) {
    uint32_t members[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) members[i] = groups[i] == group ? keys[i] : kOut;
    float sum = 0;
    for (int i = 0; i < op.group_top; ++i) sum += from_ordinal(take_best(members).key);
    if (lane() == group) key = key_of(sum);
  }
  return key;
}

// The same where group i is the warp's keys[i], as in V3, so that no group waits for another.
template <int kCount>
__device__ uint32_t rank_warp_wide_groups(const op::Route& op, const uint32_t (&keys)[kCount]) {
  uint32_t best[2] = {kOut, kOut};
#pragma unroll
  for (int group = 0; group < kCount; ++group) {
    uint32_t members[1] = {keys[group]};
    const uint32_t first = take_best(members).key;
    const uint32_t second = __reduce_max_sync(kWholeWarp, members[0]);
    if (lane() != group) continue;
    best[0] = first;
    best[1] = second;
  }
  const float sum = from_ordinal(best[0]) + (op.group_top > 1 ? from_ordinal(best[1]) : 0);
  return lane() < op.groups ? key_of(sum) : kOut;
}

template <int kCount>
__device__ void drop_weak_groups(const op::Route& op, int experts, uint32_t (&keys)[kCount]) {
  int groups[kCount];
  uint32_t group_keys[1];
  if (experts == op.groups * kWarpSize) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) groups[i] = i;
    group_keys[0] = rank_warp_wide_groups(op, keys);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) groups[i] = (i * kWarpSize + lane()) / (experts / op.groups);
    group_keys[0] = rank_groups(op, keys, groups);
  }
  const uint32_t kept =
      __ballot_sync(kWholeWarp, rank_in_warp(group_keys[0], op.groups) < op.groups_kept);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (groups[i] >= op.groups || (kept >> groups[i] & 1) == 0) keys[i] = kOut;
  }
}

// softplus(x) = max(x, 0) + log(1 + t), where t = exp(-|x|). That logarithm is 2 atanh(u), where
// u = t / (2 + t) is at most 1/3, and so the series is exact to float32's precision.
__device__ float sqrt_softplus(float value) {
  const float t = __expf(-fabsf(value));
  const float u = __fdividef(t, 2 + t);
  float series = 0;
#pragma unroll
  for (int power = 13; power > 0; power -= 2) series = series * (u * u) + 2.0F / power;
  float root;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(fmaxf(value, 0) + u * series));
  return root;
}

// Turns logits into scores.
template <int kCount>
__device__ void score(op::Scoring scoring, float (&scores)[kCount]) {
  if (scoring == op::Scoring::kSigmoid) {
#pragma unroll
    for (float& value : scores) value = __fdividef(1, 1 + __expf(-value));
    return;
  }
  if (scoring == op::Scoring::kSqrtSoftplus) {
#pragma unroll
    for (float& value : scores) value = sqrt_softplus(value);
    return;
  }
  float largest = -INFINITY;
#pragma unroll
  for (const float value : scores) largest = fmaxf(largest, value);
  largest = warp_max(largest);
  float sum = 0;
#pragma unroll
  for (float& value : scores) sum += value = expf(value - largest);
  sum = warp_sum(sum);
#pragma unroll
  for (float& value : scores) value = __fdividef(value, sum);
}

struct ChoiceArguments {
  op::Route op;
  const float* logits;
  const float* bias;
  const int32_t* given;
  int32_t* choices;
  float* weights;
  int parts;
  int rows;
  int experts;
  int top_k;
  int block_rows;
};

template <int kCount>
__device__ void load_logits(const ChoiceArguments& args, int64_t row, float (&logits)[kCount]) {
  const float* first = args.logits + row * args.experts + lane();
  const auto exists = [&](int i) { return i * kWarpSize + lane() < args.experts; };
#pragma unroll
  for (int i = 0; i < kCount; ++i) logits[i] = exists(i) ? first[i * kWarpSize] : -INFINITY;
  if (args.parts == 1) return;
#pragma unroll
  for (int part = 1; part < kMaxLogitParts; ++part) {
    first += args.rows * args.experts;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      logits[i] += part < args.parts && exists(i) ? first[i * kWarpSize] : 0;
    }
  }
}

// Lane j returns the best but j.
template <int kCount>
__device__ int find_best(const ChoiceArguments& args, const float (&scores)[kCount],
                         const float (&bias)[kCount]) {
  uint32_t keys[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t exists = (i * kWarpSize + lane() - args.experts) >> 31;  // In every bit.
    keys[i] = key_of(scores[i] + bias[i]) & exists;
  }
  if (args.op.groups > 1) drop_weak_groups(args.op, args.experts, keys);
  return sort_best(keys, args.top_k);
}

// One warp chooses for a row. Lane j returns choice j.
template <int kCount>
__device__ int choose(const ChoiceArguments& args, int64_t row, const float (&bias)[kCount]) {
  float scores[kCount];
  load_logits(args, row, scores);
  score(args.op.scoring, scores);
  const unsigned choice = args.given == nullptr
                              ? find_best(args, scores, bias)
                              : args.given[row * args.top_k + min(lane(), args.top_k - 1)];
  float weight = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float offered = __shfl_sync(kWholeWarp, scores[i], choice % kWarpSize);
    if (choice / kWarpSize == i) weight = offered;
  }
  if (lane() >= args.top_k) weight = 0;
  if (args.op.renormalise) weight = __fdividef(weight, warp_sum(weight) + 1e-20F);
  if (lane() < args.top_k) {
    args.choices[row * args.top_k + lane()] = choice;
    args.weights[row * args.top_k + lane()] = weight * args.op.scale;
  }
  return choice;
}

// Brings the choices of a cluster into its first block. A barrier of the cluster would also wait
// for the stores to global memory.
class GatheredChoices {
 public:
  // The whole cluster calls it.
  __device__ void open([[maybe_unused]] int count) {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x == 1) return;
    if (threadIdx.x == 0) {
      arrived_.init(1);
      arrived_.arrive_expecting(count * sizeof(int32_t));
    }
    sync_cluster();
#endif
  }

  __device__ void put(int index, int32_t choice) {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x > 1) {
      return send_to_block(0, shared_address(choices_ + index), choice, arrived_.address());
    }
#endif
    choices_[index] = choice;
  }

  // A lone block needs a barrier of its own after this.
  __device__ const int32_t* wait() {
    if (gridDim.x > 1) arrived_.wait(0);
    return choices_;
  }

 private:
  Barrier arrived_;
  int32_t choices_[kMaxFusedRouteRows * kMaxTopK];
};

template <int kCount>
__global__ __launch_bounds__(kMaxChoosingThreads) void choose_rows(
    const __grid_constant__ ChoiceArguments args, const __grid_constant__ ExpertGrouping grouping,
    Stamp stamp) {
  __shared__ GatheredChoices gathered;
  let_next_kernel_start(stamp);
  float bias[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int expert = i * kWarpSize + lane();
    bias[i] = args.bias != nullptr && expert < args.experts ? args.bias[expert] : 0;
  }
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  const int row = blockIdx.x * args.block_rows + warp;
  const bool chooses = warp < args.block_rows && row < args.rows;
  if (grouping.rows > 1) gathered.open(args.rows * args.top_k);
  enter_op(stamp);
  const int choice = chooses ? choose(args, row, bias) : 0;
  if (grouping.rows == 0) return;
  if (grouping.rows == 1) return moe::group_one_row(grouping, choice);
  if (chooses && lane() < args.top_k) gathered.put(row * args.top_k + lane(), choice);
  if (blockIdx.x == 0) moe::group<1>(grouping, gathered.wait(), 0, args.rows * args.top_k);
}

template <int kAtOnce>
__global__ __launch_bounds__(kMaxThreads) void group_rows(
    const __grid_constant__ ExpertGrouping grouping, int share, Stamp stamp) {
  let_next_kernel_start(stamp);
  enter_op(stamp);
  const int begin = blockIdx.x * share;
  moe::group<kAtOnce>(grouping, grouping.choices, begin,
                      min(begin + share, grouping.rows * grouping.top_k));
}

// One for each choice and for each expert, if they fit.
unsigned grouping_threads(const ExpertGrouping& grouping) {
  const int wanted = std::max(grouping.rows * grouping.top_k, grouping.experts);
  return std::min<int64_t>(kMaxThreads, round_up(wanted, kWarpSize));
}

}  // namespace

int logit_parts(const Context& context, const op::Route& op) {
  if (context.program.deterministic) return 1;
  if (small::suits(context, op.weight, context.rows(op.in))) return 1;  // It splits k itself.
  const int64_t logits =
      round_up(context.rows(op.in), kStreamingTileRows) * context.program[op.weight].capacity;
  const int64_t wanted = ceil_div(context.cols(op.in), kStreamingDepth);
  return std::clamp<int64_t>(std::min(wanted, kMaxPartLogits / logits), 1, kMaxLogitParts);
}

void choose_experts(const Context& context, const op::Route& op, int parts,
                    const ExpertGrouping& grouping) {
  constexpr int kSchedulers = 4;  // Of a multiprocessor. Warps that share one slow each other down.
  constexpr int kClusterBlocks = 8;
  const int most_blocks = context.generation >= kHopper ? kClusterBlocks : 1;
  const int block_rows = std::max<int>(kSchedulers, ceil_div(grouping.rows, most_blocks));
  const ChoiceArguments args{.op = op,
                             .logits = static_cast<const float*>(context.scratch),
                             .bias = context.data<float>(op.bias),
                             .given = context.data<int32_t>(op.given),
                             .choices = context.data<int32_t>(op.experts),
                             .weights = context.data<float>(op.weights),
                             .parts = parts,
                             .rows = context.rows(op.in),
                             .experts = static_cast<int>(context.program[op.weight].capacity),
                             .top_k = context.cols(op.experts),
                             .block_rows = block_rows};
  auto* kernel = choose_rows<kMaxExperts / kWarpSize>;
  if (args.experts <= 12 * kWarpSize) kernel = choose_rows<12>;
  if (args.experts <= 8 * kWarpSize) kernel = choose_rows<8>;
  if (args.experts <= 2 * kWarpSize) kernel = choose_rows<2>;
  const int blocks = ceil_div(args.rows, block_rows);
  LaunchDims dims{dim3(blocks), dim3(grouping.rows == 1 ? kWarpSize : block_rows * kWarpSize)};
  if (grouping.rows > 1) {
    dims.block.x =
        std::clamp<unsigned>(grouping_threads(grouping), dims.block.x, kMaxChoosingThreads);
    dims.cluster_blocks = blocks;
  }
  launch(context, kernel, dims, args, grouping, context.stamp);
}

void group_choices(const Context& context, const ExpertGrouping& grouping) {
  const int count = grouping.rows * grouping.top_k;
  const int threads = grouping_threads(grouping);
  const int share = round_up(ceil_div(count, context.multiprocessors), threads);
  launch(context, count <= threads ? group_rows<1> : group_rows<12>,
         {dim3(ceil_div(count, share)), dim3(threads)}, grouping, share, context.stamp);
}

}  // namespace lockstep::cuda
