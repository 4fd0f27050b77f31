#include <algorithm>
#include <span>

#include "backend/cuda/attention/query_tile.cuh"
#include "backend/cuda/cluster.cuh"
#include "backend/cuda/gemm/wgmma.cuh"
#include "base/range.h"

// Causal attention for prompt chunks over expanded MLA keys, with Hopper's copy engine and wgmma.
//   Tiles: 128 queries of one head by 128 keys. Keys have three stages, through which the queries
//          pass first, and values two. On long contexts a cluster of two blocks takes adjacent
//          tiles of queries, and each fetches half of every stage for both.
//   Warps: one thread fetches. Two warpgroups hold 64 queries each in registers, and take turns on
//          the tensor cores, so that one's softmax runs beside the other's products.
//   Bound: the tensor cores. Unpaired blocks also ask L2 for nearly all that it can deliver.
namespace lockstep::cuda {
namespace {

constexpr int kConsumerThreads = kPromptWarps * kWarpSize;
constexpr int kThreads = kConsumerThreads + kWarpgroupSize;
constexpr int kLeastPairedKeys = 8192;  // A pair wastes one tile of keys on the diagonal.

using KeyTile = Panels<kPromptKeys>;
static_assert(kPromptKeys == kPromptTileRows && kPromptKeys == 2 * kPageSize);

template <int kStages, int kCols>
struct StageRing {
  static constexpr int kBytes = KeyTile::bytes(kCols);

  Barrier full_barriers[kStages];
  Barrier empty_barriers[kStages];

  __device__ void init(int releases) {
    for (Barrier& barrier : full_barriers) barrier.init(1);
    for (Barrier& barrier : empty_barriers) barrier.init(releases);
  }

  static __device__ int offset(unsigned item) { return item % kStages * kBytes; }

  // Waits for room. The item's bytes count towards the barrier that it returns.
  __device__ Barrier& claim(unsigned item) {
    empty_barriers[item % kStages].wait(item / kStages % 2 ^ 1);
    full_barriers[item % kStages].arrive_expecting(kBytes);
    return full_barriers[item % kStages];
  }

  __device__ void await(unsigned item) { full_barriers[item % kStages].wait(item / kStages % 2); }

  // Each warp of the consumers calls it. Both blocks of a pair write to the stage.
  __device__ void release(unsigned item, bool paired) {
    Barrier& empty = empty_barriers[item % kStages];
    if (lane() == 0) empty.arrive();
    if (lane() == 1 && paired) arrive_in_block(empty, blockIdx.x % 2 ^ 1);
  }
};

struct Shared {
  using Keys = StageRing<3, kMlaQueryDim>;  // Item 0 is the queries.
  using Values = StageRing<2, kMlaValueDim>;

  char key_stages[3 * Keys::kBytes];
  char value_stages[2 * Values::kBytes];
  Keys keys;
  Values values;

  __device__ KeyTile key_tile(int item) const {
    return {shared_address(key_stages) + Keys::offset(item)};
  }
  __device__ KeyTile value_tile(int item) const {
    return {shared_address(value_stages) + Values::offset(item)};
  }
};

// Each gives tiles of a page's rows.
struct Maps {
  CUtensorMap queries;
  CUtensorMap expanded;
  CUtensorMap rotated_keys;
};

struct Task {
  const Segment& segment;
  QueryRows own;
  int head;
  int key_tiles;  // The same in both blocks of a pair.
  bool paired;
};

#if LOCKSTEP_HOPPER

class Producer {
 public:
  __device__ Producer(Shared& shared, const Maps& maps, const Task& task, int first_head)
      : shared_(shared),
        maps_(maps),
        task_(task),
        column_((task.head - first_head) * kExpandedDim) {}

  __device__ void run(const int32_t* pages) const {
    fetch_queries();
    fetch_keys(pages, 0);
#pragma unroll 1
    for (int tile = 0; tile < task_.key_tiles; ++tile) {
      if (tile + 1 < task_.key_tiles) fetch_keys(pages, tile + 1);
      Barrier& full = shared_.values.claim(tile);
      for (int row = first_row(); row < kPromptKeys; row += row_step()) {
        copy_expanded(shared_.value_tile(tile), tile, row, column_ + kNopeDim, full);
      }
    }
  }

 private:
  __device__ int first_row() const { return task_.paired ? blockIdx.x % 2 * kPageSize : 0; }
  __device__ int row_step() const { return task_.paired ? kPromptKeys : kPageSize; }

  __device__ void copy(KeyTile into, const CUtensorMap& map, int row, int col,
                       Barrier& full) const {
    task_.paired ? copy_tile_to_pair(into.base, map, row, col, full)
                 : copy_tile(into.base, map, row, col, full);
  }

  __device__ void copy_expanded(KeyTile into, int tile, int row, int first_col,
                                Barrier& full) const {
    static_assert(kNopeDim == kMlaValueDim);
    for (int col = 0; col < kNopeDim; col += kPanelCols) {
      copy(into.from(row, col), maps_.expanded,
           task_.segment.first_key_row + tile * kPromptKeys + row, first_col + col, full);
    }
  }

  __device__ void fetch_queries() const {
    Barrier& full = shared_.keys.claim(0);
    for (int row = 0; row < kPromptTileRows; row += kPageSize) {
      for (int col = 0; col < kMlaQueryDim; col += kPanelCols) {
        copy_tile(shared_.key_tile(0).from(row, col).base, maps_.queries, task_.own.first_row + row,
                  task_.head * kMlaQueryDim + col, full);
      }
    }
  }

  // Keys past the segment's end may be anything, since their scores are hidden.
  __device__ void fetch_keys(const int32_t* pages, int tile) const {
    const KeyTile into = shared_.key_tile(tile + 1);
    Barrier& full = shared_.keys.claim(tile + 1);
    for (int row = first_row(); row < kPromptKeys; row += row_step()) {
      const int position = min(task_.own.first_key(tile) + row, task_.segment.key_end - 1);
      const int page = pages[task_.segment.sequence.first_page + position / kPageSize];
      copy_expanded(into, tile, row, column_, full);
      copy(into.from(row, kNopeDim), maps_.rotated_keys, page * kPageSize, 0, full);
    }
  }

  Shared& shared_;
  const Maps& maps_;
  const Task& task_;
  int column_;
};

// Named barriers 1 and 2 are the warpgroups' turns to start products.
__device__ void await_turn(int warpgroup) {
  sync_threads(1 + warpgroup, kConsumerThreads);
}

__device__ void pass_turn(int warpgroup) {
  asm volatile("bar.arrive %0, %1;" ::"r"(2 - warpgroup), "n"(kConsumerThreads) : "memory");
}

__device__ void consume(Shared& shared, const PromptParams& prompt, const Task& task,
                        int warpgroup) {
  QueryTile<kMlaValueDim> own(prompt, task.own, task.head);
  const bool idle = own.key_tiles() == 0;  // It only keeps step with the other block.
  if (own.key_begin > 0 && !idle) own.resume();
  uint32_t queries[kMlaQueryDim / 16][4];
  shared.keys.await(0);
#pragma unroll
  for (int step = 0; step < kMlaQueryDim / 16; ++step) {
    shared.key_tile(0).load(queries[step], own.warp_row(), 16 * step);
  }
  __syncwarp();
  shared.keys.release(0, task.paired);

  float scores[kPromptKeys / 8][4] = {};
  uint32_t weights[kPromptKeys / 16][4];
  if (warpgroup == 1) pass_turn(warpgroup);
  shared.keys.await(1);
  await_turn(warpgroup);
  start_transposed_product(scores, queries, shared.key_tile(1));
  pass_turn(warpgroup);
  finish_products<0>(scores);
  shared.keys.release(1, task.paired);
  own.weigh(scores, 0);
  own.softmax.rescale();
  pack_weights(scores, weights);
#pragma unroll 1
  for (int tile = 1; tile < task.key_tiles; ++tile) {
    shared.keys.await(tile + 1);
    shared.values.await(tile - 1);
    await_turn(warpgroup);
    start_transposed_product(scores, queries, shared.key_tile(tile + 1));
    start_product(own.softmax.out, weights, shared.value_tile(tile - 1));
    pass_turn(warpgroup);
    finish_products<1>(scores);
    shared.keys.release(tile + 1, task.paired);
    own.weigh(scores, tile);
    finish_products<0>(own.softmax.out);
    shared.values.release(tile - 1, task.paired);
    own.rescale();
    pack_weights(scores, weights);
  }
  shared.values.await(task.key_tiles - 1);
  if (warpgroup == 0) await_turn(warpgroup);  // Takes the other's last pass.
  start_product(own.softmax.out, weights, shared.value_tile(task.key_tiles - 1));
  finish_products<0>(own.softmax.out);
  if (idle) return;
  own.has_later_keys() ? own.suspend() : own.store();
}

#endif

// The grid is [2 * heads of a run, pairs of tiles of queries, runs of heads].
__global__ __launch_bounds__(kThreads, 1) void hopper_prompt_kernel(
    const __grid_constant__ PromptParams prompt, const __grid_constant__ PromptLaunch piece,
    const __grid_constant__ Maps maps, const int32_t* pages, bool paired, Stamp stamp) {
#if LOCKSTEP_HOPPER
  extern __shared__ __align__(kTileAlignment) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  // Later queries see more keys, so they go first.
  const int tile = piece.tiles - 2 - 2 * blockIdx.y + blockIdx.x % 2;
  const Segment& segment = piece.find(&Segment::first_tile, tile);
  const QueryRows own(segment, tile);
  const int key_tiles = max(own.key_tiles(), paired ? QueryRows(segment, tile ^ 1).key_tiles() : 0);
  const int head = prompt.first_head + blockIdx.z * kHeadsTogether + blockIdx.x / 2;
  const Task task{segment, own, head, __shfl_sync(kWholeWarp, key_tiles, 0), paired};
  if (threadIdx.x == 0) {
    shared.keys.init(paired ? 2 * kPromptWarps : kPromptWarps);
    shared.values.init(paired ? 2 * kPromptWarps : kPromptWarps);
    fence_async_proxy();
  }
  paired ? sync_cluster() : __syncthreads();
  enter_op(stamp);
  if (task.key_tiles == 0 || head >= prompt.end_head) return;

  const int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / kWarpgroupSize, 0);
  if (warpgroup < kConsumerThreads / kWarpgroupSize) {
    grow_registers<240>();
    consume(shared, prompt, task, warpgroup);
  } else {
    shrink_registers<24>();
    if (threadIdx.x < kConsumerThreads + kWarpSize && elect_one()) {
      Producer(shared, maps, task, prompt.first_head).run(pages);
    }
    __syncwarp();
  }
  if (paired) sync_cluster();  // The other block may still arrive at this one's barriers.
#else
  __trap();
#endif
}

}  // namespace

void attend_expanded_on_hopper(const Context& context, const PromptParams& prompt,
                               const PromptLaunch& piece) {
  const int heads = prompt.end_head - prompt.first_head;
  const int cols = heads * kExpandedDim;
  const Maps maps{make_tensor_map(prompt.queries, context.batch.extents.tokens, prompt.query_cols,
                                  prompt.query_cols, kPageSize),
                  make_tensor_map(prompt.expanded, piece.key_rows, cols, cols, kPageSize),
                  make_tensor_map(prompt.cache.data, context.pages * kPageSize, kRopeDim,
                                  prompt.cache.cols, kPageSize)};
  const bool paired =

      std::ranges::any_of(std::span(piece.segments, piece.count), [](const Segment& segment) {
        return segment.sequence.context >= kLeastPairedKeys;
      });
  const dim3 grid(2 * std::min(heads, kHeadsTogether), piece.tiles / 2,
                  ceil_div(heads, kHeadsTogether));
  launch(context, hopper_prompt_kernel, {grid, dim3(kThreads), sizeof(Shared), paired ? 2 : 1},
         prompt, piece, maps, context.device_batch.pages, paired, context.stamp);
}

}  // namespace lockstep::cuda
