#include <algorithm>

#include "backend/cuda/attention/cursor.cuh"
#include "backend/cuda/attention/panels.cuh"

namespace lockstep::cuda {
namespace {

// A warp scores 16 keys of a tile over one of kSlices parts of their width, and then sums all the
// tile's values over its own few columns.
template <int K, int L, int T, int B, int P>
struct Latents {
  static constexpr int kKeyDim = kMlaCacheDim;
  static constexpr int kValueDim = kLatentDim;
  static constexpr int kValueColumn = 0;  // In a tile.
  static constexpr int kKeys = K;
  static constexpr int kSlices = L;
  static constexpr int kStages = T;
  static constexpr int kBlocksPerMultiprocessor = B;
  static constexpr int kPrefetched = P;
};

template <int kDim>
struct Groups {
  static constexpr int kKeyDim = kDim;
  static constexpr int kValueDim = kDim;
  static constexpr int kValueColumn = kDim;
  static constexpr int kKeys = 64;
  static constexpr int kSlices = 1;
  static constexpr int kStages = 3;
  static constexpr int kBlocksPerMultiprocessor = 256 / kDim;
};

template <class Base>
struct Shape : Base {
  using Stage = Panels<Base::kKeys>;
  static constexpr bool kLatent = Base::kValueColumn == 0;
  static constexpr int kWarps = Base::kKeys / 16 * Base::kSlices;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kSteps = Base::kKeyDim / 16 / Base::kSlices;
  static constexpr int kWarpCols = Base::kValueDim / kWarps;
  static constexpr int kStageBytes = Stage::bytes(Base::kValueColumn + Base::kKeyDim);
};

// One block: a run of heads (blockIdx.x) over one worker's tiles.
template <class S>
class Attender {
 public:
  struct Shared {
    Item items[S::kStages];
    float4 scores[S::kSlices][S::kKeys / 8][kWarpSize];
  };

  __device__ Attender(const Decode& decode, const DeviceBatch& batch, Shared& shared, void* stages)
      : decode_(decode),
        batch_(batch),
        shared_(shared),
        stages_(shared_address(stages)),
        cursor_(batch, decode.rows) {
    const int sharers = decode.partials.sharers;
    const int runs_of_group = (sharers + kDecodeHeads - 1) / kDecodeHeads;
    const int skipped = blockIdx.x % runs_of_group * kDecodeHeads;
    group_ = blockIdx.x / runs_of_group;
    first_head_ = group_ * sharers + skipped;
    heads_ = min(kDecodeHeads, sharers - skipped);
  }

  __device__ bool idle() const { return cursor_.item().kind == Item::kEnd; }

  __device__ void prefetch() const {
    Cursor<S::kKeys> ahead = cursor_;
#pragma unroll 1
    for (int i = 0; i < S::kPrefetched; ++i) {
      ahead.advance(batch_);
      prefetch_latents<S::kThreads>(ahead, decode_.cache);
    }
  }

  __device__ void run() {
    for (int i = 0; i < S::kStages - 1; ++i) request(i);
    for (int i = 0;; i = (i + 1) % S::kStages) {
      wait_for_copies<S::kStages - 2>();
      __syncthreads();
      const Item item = shared_.items[i];
      if (item.kind == Item::kEnd) return;
      request((i + S::kStages - 1) % S::kStages);
      if (item.kind == Item::kQueries) {
        take_queries(stage(i));
        continue;
      }
      share_scores(stage(i));
      __syncthreads();
      add_values(stage(i), item.keys);
      if (item.kind == Item::kLastKeys) store(item.slot());
    }
  }

 private:
  using Stage = typename S::Stage;

  static __device__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ int slice() { return warp() % S::kSlices; }
  // A slice is the same part of every panel, so that its addresses differ by constants.
  static __device__ Stage step_panel(Stage tile, int step) {
    return tile.from(0, step * S::kSlices * 16 / kPanelCols * kPanelCols);
  }
  static __device__ int step_column(int step) {
    return step * S::kSlices * 16 % kPanelCols + slice() * 16;
  }
  __device__ Stage stage(int i) const { return {stages_ + i * S::kStageBytes}; }

  __device__ void request(int i) {
    const Item item = cursor_.item();
    if (threadIdx.x == 0) shared_.items[i] = item;
    if (item.kind == Item::kQueries) {
      stage(i).template fill<S::kKeyDim, S::kThreads, std::max(kDecodeHeads, S::kThreads / 8)>(
          decode_.queries + int64_t{item.row} * decode_.query_cols + first_head_ * S::kKeyDim,
          S::kKeyDim, heads_);
      if (threadIdx.x == 0) cursor_.report_slots(decode_.partials);
    } else if (item.has_keys()) {
      const int cols = decode_.cache_cols;
      const bf16* keys = decode_.cache + cursor_.cache_row() * cols + group_ * S::kKeyDim;
      stage(i).template fill<S::kKeyDim, S::kThreads>(keys, cols, item.keys);
      if constexpr (!S::kLatent) {
        const Stage values = stage(i).from(0, S::kValueColumn);
        values.template fill<S::kValueDim, S::kThreads>(keys + cols / 2, cols, item.keys);
      }
    }
    commit_copies();
    cursor_.advance(batch_);
  }

  __device__ void take_queries(Stage queries) {
#pragma unroll
    for (int step = 0; step < S::kSteps; ++step) step_panel(queries, step).load(queries_[step], 0, step_column(step));
    softmax_ = {};
  }

  __device__ void share_scores(Stage keys) const {
    const int first_key = warp() / S::kSlices * 16;
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < S::kSteps; ++step) {
      step_panel(keys, step).multiply_transposed(sums[0], sums[1], queries_[step], first_key, step_column(step));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      shared_.scores[slice()][first_key / 8 + i][lane()] = {sums[i][0], sums[i][1], sums[i][2],
                                                            sums[i][3]};
    }
  }

  __device__ void add_values(Stage tile, int count) {
    float scores[S::kKeys / 8][4] = {};
#pragma unroll
    for (int block = 0; block < S::kKeys / 8; ++block) {
#pragma unroll
      for (const auto& slice_scores : shared_.scores) {
        const float4 part = slice_scores[block][lane()];
        scores[block][0] += part.x;
        scores[block][1] += part.y;
        scores[block][2] += part.z;
        scores[block][3] += part.w;
      }
    }
    if (count < S::kKeys) hide_keys(scores, count, count);
    softmax_.weigh(scores, decode_.scale);
    softmax_.rescale();
    uint32_t weights[S::kKeys / 16][4];
    pack_weights(scores, weights);
#pragma unroll
    for (int step = 0; step < S::kKeys / 16; ++step) {
#pragma unroll
      for (int col = 0; col < S::kWarpCols; col += 16) {
        tile.multiply(softmax_.out[col / 8], softmax_.out[col / 8 + 1], weights[step], 16 * step,
                      S::kValueColumn + warp() * S::kWarpCols + col);
      }
    }
  }

  __device__ void store(int slot) {
    const Partials& partials = decode_.partials;
    const int64_t first = int64_t{slot} * partials.heads + first_head_;
    softmax_.normalise();
    store_sums(softmax_.out, partials.outputs + first * S::kValueDim + warp() * S::kWarpCols,
               S::kValueDim, heads_);
    if (warp() == 0) store_log_weights(softmax_.top, partials.log_weights + first, heads_);
  }

  const Decode& decode_;
  const DeviceBatch& batch_;
  Shared& shared_;
  uint32_t stages_;
  Cursor<S::kKeys> cursor_;
  int group_;
  int first_head_;
  int heads_;
  uint32_t queries_[S::kSteps][4];
  RunningSoftmax<S::kWarpCols> softmax_;
};

template <class S>
__global__ __launch_bounds__(
    S::kThreads,
    S::kKeys == 64 && S::kLatent ? 1 : std::max(2, S::kBlocksPerMultiprocessor)) void decode_kernel(const Decode decode,
                                                                 const DeviceBatch batch,
                                                                 Stamp stamp) {
  extern __shared__ __align__(128) char stages[];
  __shared__ typename Attender<S>::Shared shared;
  let_next_kernel_start();
  Attender<S> attender(decode, batch, shared, stages);
  // Spare blocks make room for the next kernels. The first always stays to wait for the last one.
  if (attender.idle() && blockIdx.y > 0) return;
  if constexpr (S::kLatent) attender.prefetch();
  enter_op(stamp);
  attender.run();
}

template <class S>
void attend(const Context& context, const Decode& decode) {
  const int runs = decode.partials.runs;
  const int workers = std::clamp(context.multiprocessors * S::kBlocksPerMultiprocessor / runs, 1,
                                 decode.partials.max_workers);
  launch(context, decode_kernel<S>,
         {dim3(runs, workers), dim3(S::kThreads), S::kStages * S::kStageBytes}, decode,
         context.device_batch, context.stamp);
}

constexpr int kMergeThreads = 256;

template <int kWays>
__global__ __launch_bounds__(kMergeThreads) void merge_kernel(const Partials partials,
                                                              const Sequence* sequences, bf16* out,
                                                              Stamp stamp) {
  constexpr int kLanes = kWarpSize / kWays;
  const int row = blockIdx.x;
  const int cols = partials.heads * partials.value_dim;
  const int warp = (blockIdx.y * kMergeThreads + threadIdx.x) / kWarpSize;
  const int col = (warp * kLanes + threadIdx.x % kLanes) * 8;
  let_next_kernel_start();
  const bool padding = sequences[row].context == 0;
  enter_op(stamp);
  if (col >= cols) return;
  float sums[8];
  partials.merge<kWays>(sums, padding, row, col / partials.value_dim, col % partials.value_dim);
  if (threadIdx.x % kWarpSize < kLanes) {
    *reinterpret_cast<uint4*>(out + int64_t{row} * cols + col) = pack_bf16(sums);
  }
}

}  // namespace

Partials::Partials(ScratchLayout& scratch, const Limits& limits, int heads, int kv_heads,
                   int value_dim)
    : heads(heads),
      sharers(heads / kv_heads),
      runs(kv_heads * ceil_div(sharers, kDecodeHeads)),
      value_dim(value_dim) {
  constexpr int kMaxBlocks = 640;  // Bounds the scratch memory, whatever the device.
  max_workers = std::max(1, kMaxBlocks / runs);
  const int64_t slot_count = limits.max_running + max_workers;
  outputs = scratch.take<bf16>(slot_count * heads * value_dim);
  log_weights = scratch.take<float>(slot_count * heads);
  slots = scratch.take<int2>(limits.max_running);
}

void attend_latents(const Context& context, const Decode& decode) {
  static const int v = getenv("V") ? atoi(getenv("V")) : 0;
  if (v == 0) attend<Shape<Latents<32, 4, 4, 1, 4>>>(context, decode);
  if (v == 1) attend<Shape<Latents<32, 2, 3, 2, 2>>>(context, decode);
  if (v == 2) attend<Shape<Latents<32, 2, 4, 1, 4>>>(context, decode);
  if (v == 3) attend<Shape<Latents<64, 2, 3, 1, 2>>>(context, decode);
  if (v == 4) attend<Shape<Latents<16, 4, 4, 2, 4>>>(context, decode);
  if (v == 5) attend<Shape<Latents<32, 2, 2, 2, 2>>>(context, decode);
  if (v == 6) attend<Shape<Latents<32, 4, 4, 1, 0>>>(context, decode);
}

void attend_groups(const Context& context, const Decode& decode) {
  if (decode.partials.value_dim == 64) {
    attend<Shape<Groups<64>>>(context, decode);
  } else {
    attend<Shape<Groups<128>>>(context, decode);
  }
}

void merge_partials(const Context& context, const Partials& partials, int rows, bf16* out) {
  // Few columns mean many slots a row, and threads to spare for them.
  const int cols = partials.heads * partials.value_dim;
  const int ways = int64_t{rows} * cols <= (1 << 18) ? 4 : 1;
  launch(context, ways == 4 ? merge_kernel<4> : merge_kernel<1>,
         {dim3(rows, ceil_div(cols / 8 * ways, kMergeThreads)), dim3(kMergeThreads)}, partials,
         context.device_batch.sequences, out, context.stamp);
}

}  // namespace lockstep::cuda
