#include <algorithm>

#include "backend/cuda/attention/decode.cuh"
#include "backend/cuda/attention/panels.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kMaxBlocks = 512;  // Bounds the scratch memory, whatever the device.

int max_workers(int runs) {
  return std::max(1, kMaxBlocks / runs);
}

// A warp scores 16 keys of a tile over one of kSlices parts of their width, and then sums all the
// tile's values over its own few columns.
struct Latents {
  static constexpr int kKeyDim = kMlaCacheDim;
  static constexpr int kValueDim = kLatentDim;
  static constexpr int kValueColumn = 0;  // In a tile.
  static constexpr int kKeys = 32;
  static constexpr int kSlices = 4;
  static constexpr int kStages = 4;
  static constexpr int kBlocksPerMultiprocessor = 1;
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

// What a stage of the pipeline holds: a row's queries, and then each of its tiles of keys.
struct Item {
  enum Kind : int { kQueries, kKeys, kLastKeys, kEnd };
  Kind kind;
  int row;
  int count;  // Of keys.
};

// Walks through one worker's share of the tiles. Every thread has the same copy.
template <int kKeys>
class Cursor {
 public:
  __device__ Cursor(const DeviceBatch& batch, int rows, int worker, int workers) {
    const int lane = threadIdx.x % kWarpSize;
    const auto tiles_of = [&](int row) { return row < rows ? tiles(batch.sequences[row]) : 0; };
    int total = 0;
    for (int row = lane; row < rows; row += kWarpSize) total += tiles_of(row);
    total = __reduce_add_sync(kWholeWarp, total);
    share_ = max(1, (total + workers - 1) / workers);
    left_ = min(share_, total - worker * share_);
    if (finished()) return;

    tile_ = worker * share_;
    for (;; row_ += kWarpSize) {
      const int own = tiles_of(row_ + lane);
      const bool passed = warp_running_sum(own) <= tile_;
      const int rows_passed = __popc(__ballot_sync(kWholeWarp, passed));
      tile_ -= __reduce_add_sync(kWholeWarp, passed ? own : 0);
      if (rows_passed < kWarpSize) {
        row_ += rows_passed;
        break;
      }
    }
    sequence_ = batch.sequences[row_];
  }

  __device__ bool finished() const { return left_ <= 0; }

  // For keys, `cache_row` becomes the first one's.
  __device__ Item next(const DeviceBatch& batch, int64_t& cache_row) {
    if (finished()) return {Item::kEnd};
    while (tile_ == tiles(sequence_)) {
      sequence_ = batch.sequences[++row_];
      tile_ = 0;
      has_queries_ = false;
    }
    if (!has_queries_) {
      has_queries_ = true;
      return {Item::kQueries, row_};
    }
    const int position = tile_++ * kKeys;
    cache_row = int64_t{batch.pages[sequence_.first_page + position / kPageSize]} * kPageSize +
                position % kPageSize;
    const bool last = --left_ == 0 || tile_ == tiles(sequence_);
    return {last ? Item::kLastKeys : Item::kKeys, row_, sequence_.context - position};
  }

  // Right after a row's queries: whether this worker is the row's first.
  __device__ bool starts_row() const { return tile_ == 0; }
  // If so, how many workers the row has.
  __device__ int workers_of_row() const {
    return 1 + (max(0, tiles(sequence_) - left_) + share_ - 1) / share_;
  }

 private:
  static __device__ int tiles(const Sequence& sequence) {
    return (sequence.context + kKeys - 1) / kKeys;
  }

  Sequence sequence_;
  int row_ = 0;
  int tile_ = 0;  // Within the row.
  int share_ = 0;
  int left_ = 0;
  bool has_queries_ = false;
};

// One block: a run of heads (blockIdx.x) over one worker's tiles (blockIdx.y). Worker w's result
// for row r goes to slot r + w, which no other pair of them can reach.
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
        cursor_(batch, decode.rows, blockIdx.y, gridDim.y) {
    const int sharers = decode.partials.sharers;
    const int runs_of_group = (sharers + kDecodeHeads - 1) / kDecodeHeads;
    const int skipped = blockIdx.x % runs_of_group * kDecodeHeads;
    group_ = blockIdx.x / runs_of_group;
    first_head_ = group_ * sharers + skipped;
    heads_ = min(kDecodeHeads, sharers - skipped);
  }

  __device__ bool idle() const { return cursor_.finished(); }

  // A hint only, so it may run while the new keys are still being stored.
  __device__ void prefetch() const {
    Cursor<S::kKeys> ahead = cursor_;
    for (int i = 0; i < S::kStages; ++i) {
      int64_t cache_row = 0;
      const int keys = min(ahead.next(batch_, cache_row).count, S::kKeys);
      const bf16* first = decode_.cache + cache_row * S::kKeyDim;
      for (int at = threadIdx.x * 32; at < keys * S::kKeyDim; at += S::kThreads * 32) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(first + at));
      }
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
      add_values(stage(i), item.count);
      if (item.kind == Item::kLastKeys) store(item.row + blockIdx.y);
    }
  }

 private:
  using Stage = typename S::Stage;

  static __device__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ int slice() { return warp() % S::kSlices; }
  static __device__ int step_column(int step) { return (step * S::kSlices + slice()) * 16; }
  __device__ Stage stage(int i) const { return {stages_ + i * S::kStageBytes}; }

  __device__ void request(int i) {
    int64_t cache_row = 0;
    const Item item = cursor_.next(batch_, cache_row);
    if (threadIdx.x == 0) shared_.items[i] = item;
    if (item.kind == Item::kQueries) {
      stage(i).template fill<S::kKeyDim, S::kThreads>(
          decode_.queries + int64_t{item.row} * decode_.query_cols + first_head_ * S::kKeyDim,
          S::kKeyDim, heads_);
      if (threadIdx.x == 0 && blockIdx.x == 0 && cursor_.starts_row()) {
        decode_.partials.slots[item.row] =
            make_int2(item.row + blockIdx.y, cursor_.workers_of_row());
      }
    } else if (item.kind != Item::kEnd) {
      const int cols = decode_.cache_cols;
      const bf16* keys = decode_.cache + cache_row * cols + group_ * S::kKeyDim;
      stage(i).template fill<S::kKeyDim, S::kThreads>(keys, cols, item.count);
      if constexpr (!S::kLatent) {
        const Stage values = stage(i).from(0, S::kValueColumn);
        values.template fill<S::kValueDim, S::kThreads>(keys + cols / 2, cols, item.count);
      }
    }
    commit_copies();
  }

  __device__ void take_queries(Stage queries) {
#pragma unroll
    for (int step = 0; step < S::kSteps; ++step) queries.load(queries_[step], 0, step_column(step));
    softmax_ = {};
  }

  __device__ void share_scores(Stage keys) const {
    const int first_key = warp() / S::kSlices * 16;
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < S::kSteps; ++step) {
      keys.multiply_transposed(sums[0], sums[1], queries_[step], first_key, step_column(step));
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
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = lane() / 4 + 8 * half;
      if (warp() == 0 && lane() % 4 == 0 && head < heads_) {
        partials.log_weights[first + head] = softmax_.top[half];
      }
    }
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
    std::max(2, S::kBlocksPerMultiprocessor)) void decode_kernel(const Decode decode,
                                                                 const DeviceBatch batch,
                                                                 Stamp stamp) {
  extern __shared__ __align__(1024) char stages[];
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
                                 max_workers(runs));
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
  const int64_t slot_count = limits.max_running + max_workers(runs);
  outputs = scratch.take<bf16>(slot_count * heads * value_dim);
  log_weights = scratch.take<float>(slot_count * heads);
  slots = scratch.take<int2>(limits.max_running);
}

void attend_latents(const Context& context, const Decode& decode) {
  attend<Shape<Latents>>(context, decode);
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
