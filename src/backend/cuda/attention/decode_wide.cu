#include <algorithm>

#include "backend/cuda/attention/cursor.cuh"
#include "backend/cuda/attention/products.cuh"
#include "backend/cuda/prefetch.cuh"
#include "base/range.h"

// MLA decode attention over more than 16 heads, with Hopper's wgmma.
//   Tiles: 64 heads by 64 latents, in three stages. One barrier ends each round.
//   Warps: one warpgroup (Scorer) keeps the queries in registers and turns tile i into softmax
//          weights. Two (Adder) hold 256 output columns each, add up the values of tile i - 1, and
//          copy tile i + 1 in, widening it if it is FP8.
//   Rows: a chain of drafts may count as one row, with the heads of all its tokens.
//   Bound: the tensor cores from about 128 heads on, and reading the cache below that.
namespace lockstep::cuda {
namespace {

constexpr int kHeads = 64;
constexpr int kAdderThreads = 2 * kWarpgroupSize;
constexpr int kThreads = kAdderThreads + kWarpgroupSize;

#if LOCKSTEP_HOPPER

constexpr int kKeys = kPageSize;
constexpr int kStages = 3;
constexpr int kItems = kStages + 1;  // One more is planned than is on its way.
constexpr int kSteps = kMlaCacheDim / 16;
constexpr int kLatentSteps = kLatentDim / 16;  // The rest are rotated, and stay bfloat16.
constexpr int kRegisterSteps = 31;  // As much of the queries as 184 registers leave room for.

using Stage = Panels<kKeys>;

struct Shared {
  struct Buffer {
    char latents[Stage::bytes(kLatentDim)];
    // At first the rotated part of the keys. The values do not include it, so it makes way.
    SharedOperands<kKeys / 16> weights;
  } stages[kStages];
  SharedOperands<kSteps - kRegisterSteps> other_queries;
  StageItem items[kItems];
  // What each head's output is multiplied by before a round's values are added, and after its last.
  float decays[2][kHeads];
  float normalisers[kHeads];

  __device__ Stage stage(unsigned round) { return {shared_address(&stages[round % kStages])}; }
};
static_assert(sizeof(Shared) <= kMostSharedBytes);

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

__device__ int heads_left(const DecodeParams& decode) {
  return decode.partials.heads - first_head();
}

// Every thread's last step of a round.
__device__ void end_round() {
  fence_async_proxy();
  sync_threads(1, kThreads);
}

template <class Value>
class Scorer {
 public:
  __device__ Scorer(const DecodeParams& decode, Shared& shared)
      : decode_(decode), shared_(shared) {}

  __device__ void run() {
    for (unsigned round = 0;; ++round) {
      end_round();
      const StageItem item = shared_.items[round % kItems];
      if (item.kind == StageItem::kEnd) return;
      if (item.kind == StageItem::kQueries) {
        take_queries(shared_.stage(round));
      } else {
        score(round, item);
      }
    }
  }

 private:
  using Operand = LatentOperand<Value>;

  __device__ void take_queries(Stage stage) {
#pragma unroll
    for (int step = kRegisterSteps; step < kSteps; ++step) {
      stage.load(queries_[0], warp_head(), 16 * step);
      if (step < kLatentSteps) convert_operand<Operand>(queries_[0]);
      shared_.other_queries.store(step - kRegisterSteps, queries_[0]);
    }
#pragma unroll
    for (int step = 0; step < kRegisterSteps; ++step) {
      stage.load(queries_[step], warp_head(), 16 * step);
      convert_operand<Operand>(queries_[step]);
    }
    softmax_ = {};
  }

  __device__ void score(unsigned round, const StageItem& item) {
    float scores[kKeys / 8][4] = {};
    start_transposed_product<Operand>(scores, queries_, shared_.stage(round));
    add_transposed_product<Operand, kSteps - kRegisterSteps>(
        scores, shared_.other_queries, shared_.stage(round), kRegisterSteps, kLatentSteps);
    finish_products<0>(scores);
    if (item.keys < kKeys + (decode_.token_heads > 0 ? kMaxDraftRounds : 0)) {
      hide_keys(scores, visible_keys(item, 0), visible_keys(item, 1), kFaintScore);
    }
    softmax_.weigh</*kSlack=*/6>(scores, decode_.scale);
    uint32_t weights[kKeys / 16][4];
    pack_weights<Operand>(scores, weights);
    // These come before both barriers. After this one, the round's would order them just as well,
    // but racecheck then reports a race for a few of the writes.
    publish_decay(shared_.decays[round % 2]);
    if (item.ends_row()) {
      softmax_.normalise();
      publish_decay(shared_.normalisers);
      item.store_log_weights(softmax_.top, decode_.partials, first_head(), heads_left(decode_));
    }
    sync_threads(2, kWarpgroupSize);  // Until here another warp may still be reading the keys.
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      shared_.stages[round % kStages].weights.store(step, weights[step]);
    }
  }

  // For one of this lane's two heads, from the tile's first key on.
  __device__ int visible_keys(const StageItem& item, int half) const {
    if (decode_.token_heads == 0) return item.keys;
    const int token = (blockIdx.x * kHeads + lane_head(half)) / decode_.token_heads;
    return item.keys - max(0, decode_.keys.sequences[item.row].length - 1 - token);
  }

  __device__ void publish_decay(float (&factors)[kHeads]) const {
    if (threadIdx.x % 4 > 0) return;
    for (int half = 0; half < 2; ++half) factors[lane_head(half)] = softmax_.decay[half];
  }

  const DecodeParams& decode_;
  Shared& shared_;
  uint32_t queries_[kRegisterSteps][4] = {};
  RunningSoftmax<8> softmax_;  // The output is the adders' to keep.
};

template <class Value>
class Adder {
 public:
  __device__ Adder(const DecodeParams& decode, Shared& shared, const KeyCursor<kKeys>& cursor,
                   int warpgroup)
      : decode_(decode), shared_(shared), cursor_(cursor), warpgroup_(warpgroup) {}

  __device__ void run() {
    plan(0);
    for (unsigned next = 0;; ++next) {  // The scorer is one item behind, and the sums are two.
      request(next);
      const bool last = kind(kScored) == StageItem::kEnd;
      if (const StageItem::Kind added = kind(kAdded); added >= StageItem::kKeys) {
        start_adding(next - 2);
        look_ahead(next);
        finish_products<0>(out_);
        if (added >= StageItem::kEndOfPart) store(shared_.items[(next - 2) % kItems]);
      } else {
        look_ahead(next);
      }
      if (last) return;
      wait_for_copies<0>();
      end_round();
    }
  }

 private:
  using Operand = LatentOperand<Value>;
  static constexpr int kCols = kLatentDim / 2;
  static constexpr int kKindBits = 4;
  // How many rounds ago an item was planned.
  enum Age { kRequested, kScored, kAdded };

  __device__ int first_column() const { return warpgroup_ * kCols; }
  __device__ StageItem::Kind kind(Age age) const {
    return static_cast<StageItem::Kind>((kinds_ >> age * kKindBits) % (1 << kKindBits));
  }

  // What there is time for while the tensor cores are busy.
  __device__ void look_ahead(unsigned requested) {
    const bool keys = kind(kRequested) >= StageItem::kKeys;
    plan(requested + 1);
    if (keys) shared_.stage(requested).widen<kLatentDim, kAdderThreads, Value, Operand>();
  }

  // Leaves as little as it can to request().
  __device__ void plan(unsigned round) {
    const StageItem item = cursor_.item(decode_.keys);
    if (threadIdx.x == 0) {
      shared_.items[round % kItems] = item;
      cursor_.report_slot(decode_.partials, item);
    }
    kinds_ = kinds_ << kKindBits | item.kind;
    const int own = threadIdx.x / kWarpSize * kWarpRows + threadIdx.x % kWarpRows;
    if (item.has_keys()) {
      line_ = cursor_.cache_row(decode_.keys, own);
      valid_lines_ = item.keys;
      // The round of a row's queries is too short to hide the way to memory.
      if (kind(kScored) == StageItem::kQueries && decode_.keys.selected == nullptr &&
          threadIdx.x % kWarpSize == 0) {
        decode_.for_latent_spans<Value>(
            line_, kWarpRows, [](const void* first, int bytes) { prefetch(first, bytes); });
      }
    } else {
      const int head = blockIdx.x * kHeads;
      line_ = item.row * decode_.partials.heads + head + own;
      valid_lines_ = decode_.partials.heads - head;
    }
    cursor_.advance(decode_.keys);
  }

  __device__ void request(unsigned round) const {
    const bool keys = kind(kRequested) >= StageItem::kKeys;
    if (std::is_same_v<Value, fp8> && keys) {
      copy_fp8_keys(shared_.stage(round));
    } else if (kind(kRequested) != StageItem::kEnd) {
      // A head's query is as wide as a key.
      copy<kMlaCacheDim>(shared_.stage(round), keys ? decode_.cache.at<bf16>(0) : decode_.queries);
    }
    commit_copies();
  }

  // Of one of this warp's rows of the stage.
  __device__ int64_t line(int row) const { return __shfl_sync(kWholeWarp, line_, row % kWarpRows); }

  template <int kWidth, class Copied>
  __device__ void copy(Stage into, const Copied* matrix) const {
    gather_rows<kWidth, kAdderThreads, kKeys>(
        into, [&](int row) { return matrix + line(row) * kWidth; }, valid_lines_);
  }

  __device__ void copy_fp8_keys(Stage into) const {
    constexpr int kScales = kLatentDim / kCacheScaleCols;
    copy<kLatentDim>(into, decode_.cache.at<fp8>(0));
    into.gather_scales<kLatentDim, kAdderThreads>(
        [&](int row) { return decode_.cache.scales + line(row) * kScales; }, valid_lines_);
    copy<kRopeDim>(into.from(0, kLatentDim), decode_.rotated_keys.at<bf16>(0));
  }

  __device__ void scale_by(const float (&factors)[kHeads]) {
    const float own[] = {factors[lane_head(0)], factors[lane_head(1)]};
    if (__all_sync(kWholeWarp, own[0] == 1 && own[1] == 1)) return;
    scale_rows(out_, own);
  }

  __device__ void start_adding(unsigned round) {
    scale_by(shared_.decays[round % 2]);
    add_product<Operand>(out_, shared_.stages[round % kStages].weights,
                         shared_.stage(round).from(0, first_column()));
  }

  __device__ void store(const StageItem& added) {
    scale_by(shared_.normalisers);
    const auto [first, stride] = added.result(decode_.partials, first_head());
    store_sums(out_, first + first_column(), stride, heads_left(decode_));
    // The next row's decay of zero would not clear a NaN.
#pragma unroll
    for (int j = 0; j < kCols / 2; ++j) out_[j / 4][j % 4] = 0;
  }

  const DecodeParams& decode_;
  Shared& shared_;
  KeyCursor<kKeys> cursor_;
  int warpgroup_;
  unsigned kinds_ =
      StageItem::kQueries * 0x11;  // By Age. It starts as if there was nothing to add.
  int line_ = 0;  // Of the planned item: the row to copy for one of this warp's rows of the stage.
  int valid_lines_ = 0;
  float out_[kCols / 8][4] = {};
};

#endif

// The grid is [runs of heads, workers].
template <class Value>
__global__ __launch_bounds__(kThreads,
                             1) void wide_decode_kernel(const __grid_constant__ DecodeParams decode,
                                                        Stamp stamp) {
#if LOCKSTEP_HOPPER
  extern __shared__ __align__(kTileAlignment) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  let_next_kernel_start();
  const KeyCursor<kKeys> cursor(decode.keys);
  if (cursor.item(decode.keys).kind == StageItem::kEnd && blockIdx.y > 0) return;
  enter_op(stamp);
  // Through a shuffle, so that the compiler knows that the whole warp agrees.
  const int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / kWarpgroupSize, 0);
  if (warpgroup < kAdderThreads / kWarpgroupSize) {
    shrink_registers<160>();
    Adder<Value>(decode, shared, cursor, warpgroup).run();
  } else {
    grow_registers<184>();
    Scorer<Value>(decode, shared).run();
  }
#endif
}

template <class Value>
void attend(const Context& context, const DecodeParams& decode) {
  const int runs = ceil_div(decode.partials.heads, kHeads);
  const int workers = std::clamp(context.multiprocessors / runs, 1, decode.partials.max_workers);
  launch(context, wide_decode_kernel<Value>,
         {dim3(runs, workers), dim3(kThreads), kMostSharedBytes}, decode, context.stamp);
}

}  // namespace

void attend_latents_wide(const Context& context, const DecodeParams& decode) {
  (decode.cache.is_fp8() ? attend<fp8> : attend<bf16>)(context, decode);
}

}  // namespace lockstep::cuda
