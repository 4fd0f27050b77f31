#include <algorithm>

#include "backend/cuda/attention/cursor.cuh"
#include "backend/cuda/attention/tiles.cuh"
#include "backend/cuda/prefetch.cuh"

// Decode attention with mma.sync, for GQA, and for MLA with up to 16 heads (any number off Hopper),
// and the kernel that merges split-KV results.
//   Tiles: 16 heads by 32 latents, or by 64 keys and values, in a cp.async ring of 3 to 6 stages.
//   Warps: four, all of which copy. Each scores 16 keys (for MLA, over half their width) into
//          shared memory, then repeats the softmax and sums its quarter of the output's columns.
//   Bound: reading the cache.
namespace lockstep::cuda {
namespace {

// A warp scores 16 keys of a tile over one of kSlices parts of their width, and then sums all the
// tile's values over its own few columns.
template <class Cached>
struct MlaTiling {
  using Value = Cached;
  using Operand = LatentOperand<Cached>;
  static constexpr int kKeyDim = kMlaCacheDim;
  static constexpr int kRopeCols = sizeof(Value) == 1 ? kRopeDim : 0;  // In a plane of their own.
  static constexpr int kScaleCols = kCacheScaleCols;
  static constexpr int kValueDim = kLatentDim;
  static constexpr int kValueColumn = 0;  // In a tile.
  static constexpr int kKeys = 32;
  static constexpr int kSlices = 2;
  static constexpr int kStages = sizeof(Value) == 1 ? 5 : 3;
  static constexpr int kBlocksPerMultiprocessor = 2;
};

template <class Cached, int kDim>
struct GqaTiling {
  using Value = Cached;
  using Operand = bf16;
  static constexpr int kKeyDim = kDim;
  static constexpr int kRopeCols = 0;
  static constexpr int kScaleCols = kDim;
  static constexpr int kValueDim = kDim;
  static constexpr int kValueColumn = kDim;
  static constexpr int kKeys = 64;
  static constexpr int kSlices = 1;
  static constexpr int kStages = 6 / sizeof(Value);
  static constexpr int kBlocksPerMultiprocessor = 256 / kDim;
};

// A stage holds a tile of cached columns. In FP8, any rotated keys follow it, and then its scales
// as float32 [blocks of kScaleCols, keys].
template <class Base>
struct Shape : Base {
  using Stage = CachedTile<Base::kKeys, typename Base::Value, typename Base::Operand>;
  static constexpr bool kScaled = std::is_same_v<typename Base::Value, fp8>;
  static constexpr bool kLatent = Base::kValueColumn == 0;
  static constexpr int kWarps = Base::kKeys / 16 * Base::kSlices;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kSteps = Base::kKeyDim / 16 / Base::kSlices;
  static constexpr int kWarpCols = Base::kValueDim / kWarps;
  static constexpr int kKeyCols = Base::kKeyDim - Base::kRopeCols;  // In the tile.
  static constexpr int kTileCols = Base::kValueColumn + kKeyCols;
  static constexpr int kScalesOffset =
      Stage::bytes(kTileCols) + Panels<Base::kKeys>::bytes(Base::kRopeCols);
  static constexpr int kStageBytes = kScalesOffset + (kScaled ? kThreads * sizeof(float) : 0);
  static_assert(!kScaled || kTileCols / Base::kScaleCols * Base::kKeys == kThreads);
  static_assert(kStageBytes >= Panels<kDecodeHeads>::bytes(Base::kKeyDim));
};

// One block: a run of heads (blockIdx.x) over one worker's tiles.
template <class S>
class AttentionBlock {
 public:
  struct Shared {
    StageItem items[S::kStages];
    float4 scores[S::kSlices][S::kKeys / 8][kWarpSize];
  };

  __device__ AttentionBlock(const DecodeParams& decode, Shared& shared, void* stages)
      : decode_(decode), shared_(shared), stages_(shared_address(stages)), cursor_(decode.keys) {
    const int sharers = decode.partials.sharers;
    const int runs_of_group = (sharers + kDecodeHeads - 1) / kDecodeHeads;
    const int skipped = blockIdx.x % runs_of_group * kDecodeHeads;
    group_ = blockIdx.x / runs_of_group;
    first_head_ = group_ * sharers + skipped;
    heads_ = min(kDecodeHeads, sharers - skipped);
  }

  __device__ bool idle() const { return cursor_.item(decode_.keys).kind == StageItem::kEnd; }

  // Asks L2 for the first tiles of latents. Being only a hint, it may run while the new rows are
  // still being stored.
  __device__ void prefetch() const {
    constexpr int kStride = 64;
    if (decode_.keys.selected != nullptr) return;
    KeyCursor<S::kKeys> ahead = cursor_;
#pragma unroll 1
    for (int i = 1; i < S::kStages; ++i) {
      ahead.advance(decode_.keys);
      if (!ahead.item(decode_.keys).has_keys()) continue;
      const auto touch = [](const void* first, int bytes) {
#pragma unroll 1
        for (int at = threadIdx.x * kStride; at < bytes; at += S::kThreads * kStride) {
          prefetch_line(static_cast<const char*>(first) + at);
        }
      };
      decode_.for_latent_spans<Value>(ahead.cache_row(decode_.keys, 0),
                                      min(ahead.item(decode_.keys).keys, S::kKeys), touch);
    }
  }

  __device__ void run() {
    for (int i = 0; i < S::kStages - 1; ++i) request(i);
    for (int i = 0;; i = (i + 1) % S::kStages) {
      wait_for_copies<S::kStages - 2>();
      __syncthreads();
      const StageItem item = shared_.items[i];
      if (item.kind == StageItem::kEnd) return;
      request((i + S::kStages - 1) % S::kStages);
      if (item.kind == StageItem::kQueries) {
        take_queries({stage(i).base});
        continue;
      }
      share_scores(stage(i));
      __syncthreads();
      add_values(stage(i), item.keys);
      if (item.ends_row()) store(item);
    }
  }

 private:
  using Stage = typename S::Stage;
  using Value = typename S::Value;

  static __device__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ int slice() { return warp() % S::kSlices; }
  // A slice is the same part of every panel, so that its addresses differ by constants.
  static __device__ int step_panel(int step) {
    return step * S::kSlices * 16 / kPanelCols * kPanelCols;
  }
  static __device__ int step_column(int step) {
    return step * S::kSlices * 16 % kPanelCols + slice() * 16;
  }
  static __device__ bool in_rope_plane(int step) { return step_panel(step) >= S::kKeyCols; }
  __device__ Stage stage(int i) const { return {stages_ + i * S::kStageBytes}; }
  static __device__ Panels<S::kKeys> rotated_keys(Stage tile) {
    return {tile.base + Stage::bytes(S::kTileCols)};
  }
  static __device__ uint32_t scale_address(Stage tile, int col, int key) {
    return tile.base + S::kScalesOffset + (col / S::kScaleCols * S::kKeys + key) * sizeof(float);
  }

  __device__ void request(int i) {
    const StageItem item = cursor_.item(decode_.keys);
    if (threadIdx.x == 0) {
      shared_.items[i] = item;
      cursor_.report_slot(decode_.partials, item);
    }
    if (item.kind == StageItem::kQueries) {
      Panels<kDecodeHeads>{stage(i).base}.fill<S::kKeyDim, S::kThreads>(
          decode_.queries + int64_t{item.row} * decode_.query_cols + first_head_ * S::kKeyDim,
          S::kKeyDim, heads_);
    } else if (item.has_keys()) {
      request_keys(stage(i), item.keys);
    }
    commit_copies();
    cursor_.advance(decode_.keys);
  }

  __device__ void request_keys(Stage into, int keys) const {
    request_columns(into, 0, keys);
    if constexpr (!S::kLatent) {
      request_columns(into.from(0, S::kValueColumn), decode_.cache.cols / 2, keys);
    }
    if constexpr (S::kScaled) request_scales(into, keys);
    if constexpr (S::kRopeCols > 0) request_rotated_keys(into, keys);
  }

  template <class Tile>
  __device__ void request_columns(Tile into, int first, int keys) const {
    const auto line_of = [&](int key) {
      return decode_.cache.at<Value>(cursor_.cache_row(decode_.keys, key),
                                     first + group_ * S::kKeyDim);
    };
    gather_rows<S::kKeyCols, S::kThreads, S::kKeys>(into, line_of, keys);
  }

  // A thread copies one. Without latents, a token's two are those of this group's key and value.
  __device__ void request_scales(Stage into, int keys) const {
    constexpr int kBlocks = S::kThreads / S::kKeys;
    const int key = threadIdx.x / kBlocks;
    const int block = threadIdx.x % kBlocks;
    const int cached_block = S::kLatent ? block : block * (decode_.cache.scale_cols / 2) + group_;
    copy_float_async(scale_address(into, block * S::kScaleCols, key),
                     decode_.cache.scale_at(cursor_.cache_row(decode_.keys, key), cached_block),
                     key < keys);
  }

  __device__ void request_rotated_keys(Stage into, int keys) const {
    const auto line_of = [&](int key) {
      return decode_.rotated_keys.at<bf16>(cursor_.cache_row(decode_.keys, key));
    };
    gather_rows<kRopeDim, S::kThreads, S::kKeys>(rotated_keys(into), line_of, keys);
  }

  __device__ void take_queries(Panels<kDecodeHeads> queries) {
#pragma unroll
    for (int step = 0; step < S::kSteps; ++step) {
      const Panels<kDecodeHeads> panel = queries.from(0, step_panel(step));
      if (in_rope_plane(step)) {
        panel.load(queries_[step], 0, step_column(step));
      } else {
        Stage::load_queries(queries_[step], panel, step_column(step));
      }
    }
    softmax_ = {};
  }

  __device__ void share_scores(Stage keys) const {
    const int first_key = warp() / S::kSlices * 16;
    // Even and odd steps apart, so that each product need not wait for the one before.
    float sums[2][2][4] = {};
    LaneScales scales;
#pragma unroll
    for (int step = 0; step < S::kSteps; ++step) {
      auto& [low, high] = sums[step % 2];
      if (in_rope_plane(step)) {
        rotated_keys(keys).multiply_transposed(low, high, queries_[step], first_key,
                                               step_column(step));
        continue;
      }
      if (step * S::kSlices * 16 % S::kScaleCols == 0) {
        scales = Stage::key_scales(scale_address(keys, step_panel(step), first_key));
      }
      Stage{keys.from(0, step_panel(step))}.score(low, high, queries_[step], first_key,
                                                  step_column(step), scales);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto sum = [&](int j) { return sums[0][i][j] + sums[1][i][j]; };
      shared_.scores[slice()][first_key / 8 + i][lane()] = {sum(0), sum(1), sum(2), sum(3)};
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
    softmax_.template weigh</*kSlack=*/6>(scores, decode_.scale);
    if (__any_sync(kWholeWarp, softmax_.decay[0] != 1 || softmax_.decay[1] != 1))
      softmax_.rescale();
    uint32_t weights[S::kKeys / 16][4];
    pack_weights<typename S::Operand>(scores, weights);
    const int first_col = S::kValueColumn + warp() * S::kWarpCols;
#pragma unroll
    for (int step = 0; step < S::kKeys / 16; ++step) {
      const LaneScales scales = Stage::value_scales(scale_address(tile, first_col, 16 * step));
#pragma unroll
      for (int col = 0; col < S::kWarpCols; col += 16) {
        tile.add(softmax_.out[col / 8], softmax_.out[col / 8 + 1], weights[step], 16 * step,
                 first_col + col, scales);
      }
    }
  }

  __device__ void store(StageItem item) {
    const auto [first, stride] = item.result(decode_.partials, first_head_);
    softmax_.normalise();
    Stage::store(softmax_.out, first + warp() * S::kWarpCols, stride, heads_);
    if (warp() == 0) item.store_log_weights(softmax_.top, decode_.partials, first_head_, heads_);
  }

  const DecodeParams& decode_;
  Shared& shared_;
  uint32_t stages_;
  KeyCursor<S::kKeys> cursor_;
  int group_;
  int first_head_;
  int heads_;
  uint32_t queries_[S::kSteps][4];
  RunningSoftmax<S::kWarpCols> softmax_;
};

template <class S>
__global__ __launch_bounds__(S::kThreads, S::kBlocksPerMultiprocessor) void decode_kernel(
    const __grid_constant__ DecodeParams decode, Stamp stamp) {
  extern __shared__ __align__(128) char stages[];
  __shared__ typename AttentionBlock<S>::Shared shared;
  let_next_kernel_start();
  AttentionBlock<S> attender(decode, shared, stages);
  // Spare blocks make room for the next kernels. The first always stays to wait for the last one.
  if (attender.idle() && blockIdx.y > 0) return;
  if constexpr (S::kLatent) attender.prefetch();
  enter_op(stamp);
  attender.run();
}

template <class S>
void attend(const Context& context, const DecodeParams& decode) {
  const int runs = decode.partials.runs;
  const int workers = std::clamp(context.multiprocessors * S::kBlocksPerMultiprocessor / runs, 1,
                                 decode.partials.max_workers);
  launch(context, decode_kernel<S>,
         {dim3(runs, workers), dim3(S::kThreads), S::kStages * S::kStageBytes}, decode,
         context.stamp);
}

template <int kWays>
__global__ __launch_bounds__(MergeGeometry::kThreads) void merge_kernel(
    const SplitKvResults partials, const AttendedKeys keys, Stamp stamp) {
  const int row = blockIdx.x;
  let_next_kernel_start();
  const bool padding = keys.count(row) == 0;
  enter_op(stamp);
  if (!padding && partials.slots[row].x == partials.slots[row].y) return;
  MergeGeometry::for_own_pieces<kWays>(partials, [&](int head, int col) {
    float sums[8];
    partials.merge<kWays>(sums, padding, row, head, col);
    bf16* merged =
        partials.merged + (int64_t{row} * partials.heads + head) * partials.merged_stride;
    if (lane() < kWarpSize / kWays) *reinterpret_cast<uint4*>(merged + col) = pack_bf16(sums);
  });
}

template <class Value>
void attend_groups_of(const Context& context, const DecodeParams& decode) {
  if (decode.partials.value_dim == 64) {
    attend<Shape<GqaTiling<Value, 64>>>(context, decode);
  } else {
    attend<Shape<GqaTiling<Value, 128>>>(context, decode);
  }
}

}  // namespace

SplitKvResults::SplitKvResults(ScratchLayout& scratch, int rows, int heads, int kv_heads,
                               int value_dim, const FixedParts& parts)
    : heads(heads),
      sharers(heads / kv_heads),
      runs(kv_heads * ceil_div(sharers, kDecodeHeads)),
      value_dim(value_dim) {
  constexpr int kMaxBlocks = 640;  // Bounds the scratch memory, whatever the device.
  max_workers = std::max(1, kMaxBlocks / runs);
  const int64_t slot_count = std::max(rows + max_workers, parts.slots());
  outputs = scratch.take<bf16>(slot_count * heads * value_dim);
  log_weights = scratch.take<float>(slot_count * heads);
  slots = scratch.take<int2>(rows);
}

void attend_latents(const Context& context, const DecodeParams& decode) {
  (decode.cache.is_fp8() ? attend<Shape<MlaTiling<fp8>>> : attend<Shape<MlaTiling<bf16>>>)(context,
                                                                                           decode);
}

void attend_groups(const Context& context, const DecodeParams& decode) {
  (decode.cache.is_fp8() ? attend_groups_of<fp8> : attend_groups_of<bf16>)(context, decode);
}

MergeGeometry::MergeGeometry(const DecodeParams& decode) {
  constexpr int64_t kMostBlocks = 4096;  // With many rows, most have nothing to merge.
  const int rows = decode.keys.rows;
  const int cols = decode.partials.heads * decode.partials.value_dim;
  // Few columns mean many slots a row, and threads to spare for them.
  const bool few = decode.keys.parts.used() ? decode.partials.sharers <= kDecodeHeads
                                            : int64_t{rows} * cols <= (1 << 18);
  ways = few ? 4 : 1;
  grid = dim3(rows, std::min(ceil_div(cols / 8 * ways, kThreads), ceil_div(kMostBlocks, rows)));
}

void merge_partials(const Context& context, const DecodeParams& decode) {
  const MergeGeometry geometry(decode);
  launch(context, geometry.ways == 4 ? merge_kernel<4> : merge_kernel<1>,
         {geometry.grid, dim3(MergeGeometry::kThreads)}, decode.partials, decode.keys,
         context.stamp);
}

}  // namespace lockstep::cuda
