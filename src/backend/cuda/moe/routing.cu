#include "backend/cuda/moe/routing.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/moe/grouping.cuh"
#include "base/range.h"

// Chooses each row's experts from the router's logits, and groups the choices into tiles by expert.
// With up to 32 rows, one block does both.
//   Tiles: a warp chooses for one row, with its experts spread over the lanes. Each grouping block
//          counts all choices, and places its own share of them.
//   Warps: when grouping, all count, cut the tiles of some experts each, and place.
//   Bound: latency: a chain of warp reductions, then four barriers.
namespace lockstep::cuda {
namespace {

constexpr int kMaxThreads = kMaxFusedRouteRows * kWarpSize;

// Keys order as their values do. NaN ranks below every number, and kOut below that.
constexpr uint32_t kOut = 0;

__device__ uint32_t key_of(float value) {
  return isnan(value) ? kOut + 1 : ordinal_of(value);
}

struct Best {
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

// How many of the first `lanes` come before this one: those with a larger key, or on a tie with a
// lower number.
__device__ int rank_in_warp(uint32_t key, int lanes) {
  int rank = 0;
#pragma unroll 8
  for (int other = 0; other < lanes; ++other) {
    const uint32_t theirs = __shfl_sync(kWholeWarp, key, other);
    rank += theirs > key || (theirs == key && other < lane());
  }
  return rank;
}

// Lane j returns the index of the best key but j, for j < count. Only keys that reach the count-th
// best of the lanes' largest can be among those, and they are seldom more than one for each lane.
template <int kCount>
__device__ int sort_best(uint32_t (&keys)[kCount], int count) {
  __shared__ Best all_candidates[kMaxThreads / kWarpSize][kWarpSize];
  Best* candidates = all_candidates[threadIdx.x / kWarpSize];
  uint32_t largest = kOut;
  for (const uint32_t key : keys) largest = max(largest, key);
  uint32_t least = kOut;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    least = __reduce_max_sync(kWholeWarp, largest);
    if (largest == least) largest = kOut;
  }
  int found = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const bool reaches = keys[i] >= least && keys[i] != kOut;
    const unsigned lanes = __ballot_sync(kWholeWarp, reaches);
    const int place = found + __popc(lanes & ((1U << lane()) - 1));
    if (reaches && place < kWarpSize) candidates[place] = {keys[i], i * kWarpSize + lane()};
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
  for (float& value : scores) value /= sum;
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
    keys[i] = i * kWarpSize + lane() < args.experts ? key_of(scores[i] + bias[i]) : kOut;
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
  const int choice = args.given == nullptr
                         ? find_best(args, scores, bias)
                         : args.given[row * args.top_k + min(lane(), args.top_k - 1)];
  float weight = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float offered = __shfl_sync(kWholeWarp, scores[i], choice % kWarpSize);
    if (choice / kWarpSize == i && lane() < args.top_k) weight = offered;
  }
  if (args.op.renormalise) weight /= warp_sum(weight) + 1e-20F;
  if (lane() < args.top_k) {
    args.choices[row * args.top_k + lane()] = choice;
    args.weights[row * args.top_k + lane()] = weight * args.op.scale;
  }
  return choice;
}

template <int kCount>
__global__ __launch_bounds__(kMaxThreads) void choose_rows(
    const __grid_constant__ ChoiceArguments args, const __grid_constant__ ExpertGrouping grouping,
    Stamp stamp) {
  __shared__ int32_t choices[kMaxFusedRouteRows * kMaxTopK];
  let_next_kernel_start();
  float bias[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int expert = i * kWarpSize + lane();
    bias[i] = args.bias != nullptr && expert < args.experts ? args.bias[expert] : 0;
  }
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize;
  enter_op(stamp);
  const int choice = row < args.rows ? choose(args, row, bias) : 0;
  if (grouping.rows == 0) return;
  if (grouping.rows == 1) return moe::group_one_row(grouping, choice);
  if (row < args.rows && lane() < args.top_k) choices[row * args.top_k + lane()] = choice;
  moe::group<1>(grouping, choices, 0, args.rows * args.top_k);
}

template <int kAtOnce>
__global__ __launch_bounds__(kMaxThreads) void group_rows(
    const __grid_constant__ ExpertGrouping grouping, int share, Stamp stamp) {
  let_next_kernel_start();
  enter_op(stamp);
  const int begin = blockIdx.x * share;
  moe::group<kAtOnce>(grouping, grouping.choices, begin,
                      min(begin + share, grouping.rows * grouping.top_k));
}

}  // namespace

int logit_parts(const Context& context, const op::Route& op) {
  if (context.program.deterministic) return 1;
  const int64_t logits =
      round_up(context.rows(op.in), kStreamingTileRows) * context.program[op.weight].capacity;
  const int64_t wanted = ceil_div(context.cols(op.in), kStreamingDepth);
  return std::clamp<int64_t>(std::min(wanted, kMaxPartLogits / logits), 1, kMaxLogitParts);
}

void choose_experts(const Context& context, const op::Route& op, const ExpertGrouping& grouping) {
  const ChoiceArguments args{.op = op,
                             .logits = static_cast<const float*>(context.scratch),
                             .bias = context.data<float>(op.bias),
                             .given = context.data<int32_t>(op.given),
                             .choices = context.data<int32_t>(op.experts),
                             .weights = context.data<float>(op.weights),
                             .parts = logit_parts(context, op),
                             .rows = context.rows(op.in),
                             .experts = static_cast<int>(context.program[op.weight].capacity),
                             .top_k = context.cols(op.experts)};
  auto* kernel = choose_rows<kMaxExperts / kWarpSize>;
  if (args.experts <= 12 * kWarpSize) kernel = choose_rows<12>;
  if (args.experts <= 8 * kWarpSize) kernel = choose_rows<8>;
  if (args.experts <= 2 * kWarpSize) kernel = choose_rows<2>;
  const int warps = grouping.rows == 1 ? 1 : std::max(grouping.rows, 4);
  launch(context, kernel, {dim3(ceil_div(args.rows, warps)), dim3(warps * kWarpSize)}, args,
         grouping, context.stamp);
}

void group_choices(const Context& context, const ExpertGrouping& grouping) {
  const int count = grouping.rows * grouping.top_k;
  const int threads =
      std::min<int64_t>(kMaxThreads, round_up(std::max(count, grouping.experts), kWarpSize));
  const int share = round_up(ceil_div(count, context.multiprocessors), threads);
  launch(context, count <= threads ? group_rows<1> : group_rows<12>,
         {dim3(ceil_div(count, share)), dim3(threads)}, grouping, share, context.stamp);
}

}  // namespace lockstep::cuda
