#include <algorithm>

#include "backend/cuda/attention/cursor.cuh"
#include "backend/cuda/attention/products.cuh"
#include "base/range.h"

// Decoding over latents with many heads is bound by arithmetic, so on Hopper a block takes 64 heads
// and divides the labour. One warpgroup keeps the queries in registers and turns each tile into
// weights. Two others hold half of the output each, add up the values of the tile before, and copy
// the next one in. One barrier ends each round.
namespace lockstep::cuda {
namespace {

constexpr int kHeads = 64;
constexpr int kAdderThreads = 2 * kWarpgroupSize;
constexpr int kThreads = kAdderThreads + kWarpgroupSize;
constexpr int kSharedBytes = 227 << 10;

#if LOCKSTEP_HOPPER

constexpr int kKeys = kPageSize;
constexpr int kStages = 3;
constexpr int kSteps = kMlaCacheDim / 16;
constexpr int kRegisterSteps = 31;  // As much of the queries as 184 registers leave room for.

using Stage = Panels<kKeys>;

struct Shared {
  struct Buffer {
    char latents[Stage::bytes(kLatentDim)];
    // At first the rotated part of the keys. The values do not include it, so it makes way.
    SharedOperands<kKeys / 16> weights;
  } stages[kStages];
  SharedOperands<kSteps - kRegisterSteps> other_queries;
  Item items[kStages];
  // What each head's output is multiplied by before a round's values are added, and after its last.
  float decays[2][kHeads];
  float normalisers[kHeads];

  __device__ Stage stage(unsigned round) { return {shared_address(&stages[round % kStages])}; }
};
static_assert(sizeof(Shared) <= kSharedBytes);

__device__ int warp_head() {
  return threadIdx.x % kWarpgroupSize / kWarpSize * 16;
}

__device__ int lane_head(int half) {
  return warp_head() + threadIdx.x % kWarpSize / 4 + 8 * half;
}

// The index of this warp's first head in a slot of the partial results, and how many it has.
__device__ int64_t first_result(const Partials& partials, Item item) {
  return int64_t{item.slot()} * partials.heads + blockIdx.x * kHeads + warp_head();
}

__device__ int warp_heads(const Partials& partials) {
  return partials.heads - static_cast<int>(blockIdx.x) * kHeads - warp_head();
}

// Every thread's last step of a round.
__device__ void end_round() {
  fence_async_proxy();
  sync_threads(1, kThreads);
}

__device__ void publish(const float (&own)[2], float (&factors)[kHeads]) {
  if (threadIdx.x % 4 > 0) return;
  for (int half = 0; half < 2; ++half) factors[lane_head(half)] = own[half];
}

class Scorer {
 public:
  __device__ Scorer(const Decode& decode, Shared& shared) : decode_(decode), shared_(shared) {}

  __device__ void run() {
    for (unsigned round = 0;; ++round) {
      end_round();
      const Item item = shared_.items[round % kStages];
      if (item.kind == Item::kEnd) return;
      if (item.kind == Item::kQueries) {
        take_queries(shared_.stage(round));
      } else {
        score(round, item);
      }
    }
  }

 private:
  __device__ void take_queries(Stage stage) {
#pragma unroll
    for (int step = kRegisterSteps; step < kSteps; ++step) {
      stage.load(queries_[0], warp_head(), 16 * step);
      shared_.other_queries.store(step - kRegisterSteps, queries_[0]);
    }
#pragma unroll
    for (int step = 0; step < kRegisterSteps; ++step) {
      stage.load(queries_[step], warp_head(), 16 * step);
    }
    softmax_ = {};
  }

  __device__ void score(unsigned round, Item item) {
    float scores[kKeys / 8][4] = {};
    start_transposed_product(scores, queries_, shared_.stage(round));
    add_transposed_product(scores, shared_.other_queries, shared_.stage(round), kRegisterSteps);
    finish_products<0>(scores);
    if (item.keys < kKeys) hide_keys(scores, item.keys, item.keys);
    softmax_.weigh(scores, decode_.scale);
    uint32_t weights[kKeys / 16][4];
    pack_weights(scores, weights);
    sync_threads(2, kWarpgroupSize);  // Until here another warp may still be reading the keys.
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      shared_.stages[round % kStages].weights.store(step, weights[step]);
    }
    publish(softmax_.decay, shared_.decays[round % 2]);
    if (item.kind != Item::kLastKeys) return;

    const Partials& partials = decode_.partials;
    softmax_.normalise();
    publish(softmax_.decay, shared_.normalisers);
    store_log_weights(softmax_.top, partials.log_weights + first_result(partials, item),
                      warp_heads(partials));
  }

  const Decode& decode_;
  Shared& shared_;
  uint32_t queries_[kRegisterSteps][4] = {};
  RunningSoftmax<8> softmax_;  // The output is the adders' to keep.
};

class Adder {
 public:
  __device__ Adder(const Decode& decode, const DeviceBatch& batch, Shared& shared,
                   const Cursor<kKeys>& cursor)
      : decode_(decode), batch_(batch), shared_(shared), cursor_(cursor) {}

  __device__ void run() {
    request(0);
    Item scored;
    for (unsigned round = 0;; ++round) {
      wait_for_copies<0>();
      end_round();
      request(round + 1);
      if (scored.has_keys()) add(round - 1, scored);
      scored = shared_.items[round % kStages];
      if (scored.kind == Item::kEnd) return;
    }
  }

 private:
  static constexpr int kCols = kLatentDim / 2;

  static __device__ int first_column() { return threadIdx.x / kWarpgroupSize * kCols; }

  __device__ void request(unsigned round) {
    const Item item = cursor_.item();
    if (threadIdx.x == 0) shared_.items[round % kStages] = item;
    if (item.kind == Item::kEnd) return;
    if (threadIdx.x == 0 && item.kind == Item::kQueries) cursor_.report_slots(decode_.partials);
    const int first_head = blockIdx.x * kHeads;
    const bf16* source =
        item.has_keys()
            ? decode_.cache + cursor_.cache_row() * kMlaCacheDim
            : decode_.queries + int64_t{item.row} * decode_.query_cols + first_head * kMlaCacheDim;
    shared_.stage(round).fill<kMlaCacheDim, kAdderThreads>(
        source, kMlaCacheDim, item.has_keys() ? item.keys : decode_.partials.heads - first_head);
    commit_copies();
    cursor_.advance(batch_);
  }

  __device__ void scale_by(const float (&factors)[kHeads]) {
    const float own[] = {factors[lane_head(0)], factors[lane_head(1)]};
    scale_rows(out_[0], own);
    scale_rows(out_[1], own);
  }

  __device__ void add(unsigned round, Item item) {
    scale_by(shared_.decays[round % 2]);
    start_product(out_, shared_.stages[round % kStages].weights, shared_.stage(round).from(0, first_column()));
    // A tile has only one round to arrive, which is too short to come from memory.
    prefetch_latents<kAdderThreads>(cursor_, decode_.cache);
    finish_products<0>(out_[0]);
    finish_products<0>(out_[1]);
    if (item.kind != Item::kLastKeys) return;

    const Partials& partials = decode_.partials;
    scale_by(shared_.normalisers);
    bf16* result = partials.outputs + first_result(partials, item) * kLatentDim + first_column();
    store_sums(out_[0], result, kLatentDim, warp_heads(partials));
    store_sums(out_[1], result + kCols / 2, kLatentDim, warp_heads(partials));
    // The next row's decay of zero would not clear a NaN.
#pragma unroll
    for (int j = 0; j < kCols / 2; ++j) out_[j / 64][j / 4 % 16][j % 4] = 0;
  }

  const Decode& decode_;
  const DeviceBatch& batch_;
  Shared& shared_;
  Cursor<kKeys> cursor_;
  float out_[2][kCols / 16][4] = {};
};

#endif

// The grid is [runs of heads, workers].
__global__ __launch_bounds__(kThreads, 1) void wide_decode_kernel(const Decode decode,
                                                                  const DeviceBatch batch,
                                                                  Stamp stamp) {
#if LOCKSTEP_HOPPER
  extern __shared__ __align__(kTileAlignment) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  let_next_kernel_start();
  const Cursor<kKeys> cursor(batch, decode.rows);
  if (cursor.item().kind == Item::kEnd && blockIdx.y > 0) return;
  enter_op(stamp);
  if (threadIdx.x < kAdderThreads) {
    shrink_registers<160>();
    Adder(decode, batch, shared, cursor).run();
  } else {
    grow_registers<184>();
    Scorer(decode, shared).run();
  }
#endif
}

}  // namespace

void attend_latents_wide(const Context& context, const Decode& decode) {
  const int runs = ceil_div(decode.partials.heads, kHeads);
  const int workers = std::clamp(context.multiprocessors / runs, 1, decode.partials.max_workers);
  launch(context, wide_decode_kernel, {dim3(runs, workers), dim3(kThreads), kSharedBytes}, decode,
         context.device_batch, context.stamp);
}

}  // namespace lockstep::cuda
