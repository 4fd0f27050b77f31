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
  float decays[2][kHeads];  // What each head's output is multiplied by before a round adds to it.

  __device__ Stage stage(unsigned round) { return {shared_address(&stages[round % kStages])}; }
};
static_assert(sizeof(Shared) <= kSharedBytes);

__device__ int warp_head() {
  return threadIdx.x % kWarpgroupSize / kWarpSize * 16;
}

__device__ int lane_head(int half) {
  return warp_head() + threadIdx.x % kWarpSize / 4 + 8 * half;
}

// This warp's first head of all, and how many there are from it on.
__device__ int first_head() {
  return blockIdx.x * kHeads + warp_head();
}

__device__ int heads_left(const Decode& decode) {
  return decode.partials.heads - first_head();
}

// Every thread's last step of a round.
__device__ void end_round() {
  fence_async_proxy();
  sync_threads(1, kThreads);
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
    if (item.ends_row()) normalise(scores, item);
    uint32_t weights[kKeys / 16][4];
    pack_weights(scores, weights);
    sync_threads(2, kWarpgroupSize);  // Until here another warp may still be reading the keys.
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      shared_.stages[round % kStages].weights.store(step, weights[step]);
    }
    if (threadIdx.x % 4 > 0) return;
    for (int half = 0; half < 2; ++half) {
      shared_.decays[round % 2][lane_head(half)] = softmax_.decay[half];
    }
  }

  // Scales a row's last weights, and all that came before, so that they add up to one.
  __device__ void normalise(float (&weights)[kKeys / 8][4], Item item) {
    const float earlier[] = {softmax_.decay[0], softmax_.decay[1]};
    softmax_.normalise();
    scale_rows(weights, softmax_.decay);
    for (int half = 0; half < 2; ++half) softmax_.decay[half] *= earlier[half];
    item.store_log_weights(softmax_.top, decode_.partials, first_head(), heads_left(decode_));
  }

  const Decode& decode_;
  Shared& shared_;
  uint32_t queries_[kRegisterSteps][4] = {};
  RunningSoftmax<8> softmax_;  // The output is the adders' to keep.
};

template <class Value>
class Adder {
 public:
  __device__ Adder(const Decode& decode, Shared& shared, const Cursor<kKeys>& cursor)
      : decode_(decode), shared_(shared), cursor_(cursor) {}

  __device__ void run() {
    request(0);
    receive(0);
    for (unsigned round = 0;; ++round) {
      end_round();
      request(round + 1);
      if (round > 0 && item(round - 1).has_keys()) {
        start_adding(round - 1);
        receive(round + 1);
        finish_adding(item(round - 1));
      } else {
        receive(round + 1);
      }
      if (item(round).kind == Item::kEnd) return;
    }
  }

 private:
  static constexpr int kCols = kLatentDim / 2;

  static __device__ int first_column() { return threadIdx.x / kWarpgroupSize * kCols; }
  __device__ Item& item(unsigned round) const { return shared_.items[round % kStages]; }

  __device__ void request(unsigned round) {
    const Item next = cursor_.item();
    if (threadIdx.x == 0) item(round) = next;
    if (next.has_keys()) {
      const auto line_of = [&](int key) {
        return decode_.cache.at<Value>(cursor_.cache_row(decode_.keys, key));
      };
      gather_rows<kMlaCacheDim, kAdderThreads, kKeys>(shared_.stage(round), line_of, next.keys);
    } else if (next.kind == Item::kQueries) {
      if (threadIdx.x == 0) cursor_.report_slots(decode_.partials);
      const int head = blockIdx.x * kHeads;
      shared_.stage(round).fill<kMlaCacheDim, kAdderThreads>(
          decode_.queries + int64_t{next.row} * decode_.query_cols + head * kMlaCacheDim,
          kMlaCacheDim, decode_.partials.heads - head);
    }
    commit_copies();
  }

  __device__ void receive(unsigned round) {
    const bool has_keys = cursor_.item().has_keys();
    cursor_.advance(decode_.keys);
    wait_for_copies<0>();
    if (has_keys) shared_.stage(round).widen<kMlaCacheDim, kAdderThreads, Value>();
  }

  __device__ void start_adding(unsigned round) {
    const float* decays = shared_.decays[round % 2];
    const float own[] = {decays[lane_head(0)], decays[lane_head(1)]};
    if (__any_sync(kWholeWarp, own[0] != 1 || own[1] != 1)) {
      scale_rows(out_[0], own);
      scale_rows(out_[1], own);
    }
    start_product(out_, shared_.stages[round % kStages].weights,
                  shared_.stage(round).from(0, first_column()));
  }

  __device__ void finish_adding(const Item& added) {
    finish_products<0>(out_[0]);
    finish_products<0>(out_[1]);
    if (!added.ends_row()) return;

    const auto [first, stride] = added.result(decode_.partials, first_head());
    store_sums(out_[0], first + first_column(), stride, heads_left(decode_));
    store_sums(out_[1], first + first_column() + kCols / 2, stride, heads_left(decode_));
    // The next row's decay of zero would not clear a NaN.
#pragma unroll
    for (int j = 0; j < kCols / 2; ++j) out_[j / 64][j / 4 % 16][j % 4] = 0;
  }

  const Decode& decode_;
  Shared& shared_;
  Cursor<kKeys> cursor_;
  float out_[2][kCols / 16][4] = {};
};

#endif

// The grid is [runs of heads, workers].
template <class Value>
__global__ __launch_bounds__(kThreads,
                             1) void wide_decode_kernel(const __grid_constant__ Decode decode,
                                                        Stamp stamp) {
#if LOCKSTEP_HOPPER
  extern __shared__ __align__(kTileAlignment) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  let_next_kernel_start();
  const Cursor<kKeys> cursor(decode.keys);
  if (cursor.item().kind == Item::kEnd && blockIdx.y > 0) return;
  enter_op(stamp);
  // Through a shuffle, so that the compiler knows that no warp diverges here.
  if (__shfl_sync(kWholeWarp, threadIdx.x, 0) < kAdderThreads) {
    shrink_registers<160>();
    Adder<Value>(decode, shared, cursor).run();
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
  launch(context, decode.cache.is_fp8 ? wide_decode_kernel<fp8> : wide_decode_kernel<bf16>,
         {dim3(runs, workers), dim3(kThreads), kSharedBytes}, decode, context.stamp);
}

}  // namespace lockstep::cuda
