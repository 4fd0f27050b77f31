#pragma once

#include "backend/cuda/gemm/fp8/stages.cuh"
#include "backend/cuda/prefetch.cuh"

// The warpgroup that fills the stages.
namespace lockstep::cuda::fp8 {

#if LOCKSTEP_HOPPER

// Two blocks that are paired take an even item and the next. These have equally many steps, and as
// a rule the same weights. If the work runs out between them, both do the first.
__device__ inline WorkItem paired_work(const WorkList& list, int item) {
  const int dense_items = list.dense_items + list.dense_items % 2;
  if (item < dense_items) return list[min(item, list.dense_items - 1)];
  if (list.gemm.max_tiles == 0) return {};
  const int index = item - dense_items;
  const int first = list.items_with(index / 2 / list.tile_items * 2) + index / 2 % list.tile_items;
  const WorkItem even = list[first];
  const WorkItem own = list[first + index % 2 * list.tile_items.value()];
  return own.rows > 0 ? own : even;
}

// Fetches the steps of one item. Whole warps use it.
template <int kPanelRows, bool kPaired>
class TileLoader {
 public:
  __device__ TileLoader(const Plan& plan, int item)
      : work_(kPaired ? paired_work(plan.list, item) : plan.list[item]),
        operands_(work_.routed ? plan.routed : plan.dense) {
    const Product& product = plan.list.product_of(work_);
    shared_ = kPaired && paired_work(plan.list, item ^ 1).weight_row == work_.weight_row;
    const Steps steps(product, is_halved<kPanelRows>(plan));
    steps_ = work_.rows > 0 ? uniform(steps.count) : 0;
    first_step_ = steps.first;
    slice_steps_ = plan.list.slice_of(work_) * (product.k / kScaleCols);
    second_panel_ = work_.first_col + kPanelRows < product.n ? kPanelRows : 0;
    if (plan.list.gemm.gated()) second_panel_ = product.n;
    gathers_ = uniform(work_.routed && plan.gathers) != 0;
    bytes_ = (second_panel_ != 0 ? 2 : 1) * kPanelBytes;
    if (!gathers_)
      bytes_ += min(plan.input_bytes, (work_.rows > kConsumerRows ? 2 : 1) * kConsumerBytes);
    weight_scales_ = product.scales.of_row(work_.weight_row + lane() % 2 * second_panel_);
    k_ = product.k;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = i * kWarpSize + lane();
      sources_[i] = work_.first_row + row;
      if (gathers_) sources_[i] = row < work_.rows ? plan.list.gemm.source_rows[sources_[i]] : 0;
    }
  }

  __device__ int steps() const { return steps_; }

  // One thread calls it. The bytes may arrive before the stage expects them.
  __device__ void fetch_weights(const StageRing& ring, int step) const {
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      if (panel == 1 && second_panel_ == 0) break;
      const uint32_t place = ring.weights() + panel * kPanelBytes;
      const int row = work_.weight_row + panel * second_panel_;
      if (!shared_) {
        copy_tile(place, operands_.weights, row, col_of(step), ring.header().full,
                  work_.alone ? L2Hint::kEvictFirst : L2Hint::kNormal);
      } else if (panel == blockIdx.x % 2) {
        copy_tile_to_pair(place, operands_.weights, row, col_of(step), ring.header().full);
      }
    }
  }

  __device__ void fetch(const StageRing& ring, int step, bool with_weights) const {
    TileHeader& header = ring.header();
    if (elect_one()) {
      const auto copy = [&](int half) {
        copy_tile(ring.input() + half * kConsumerBytes, operands_.input,
                  work_.first_row + half * kConsumerRows, col_of(slice_steps_ + step), header.full);
      };
      if (with_weights) fetch_weights(ring, step);
      if (!gathers_) copy(0);
      if (!gathers_ && work_.rows > kConsumerRows) copy(1);
      if (step == 0) header.work = work_;
      header.full.arrive_expecting(bytes_);
    }
    if (lane() < 2) copy_scale(header.weight_scales[lane()], weight_scales_ + first_step_ + step);
    const Fp8Input& input = operands_.quantised;
    const float* scales = input.scales + int64_t{slice_steps_ + first_step_ + step} * input.rows;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = i * kWarpSize + lane();
      if (row < work_.rows) copy_scale(header.input_scales[row], scales + sources_[i]);
    }
    if (gathers_) gather(ring, step);
    header.full.arrive_after_copies();
  }

 private:
  static constexpr int kPanelBytes = kPanelRows * kTileRowBytes;
  static constexpr int kLaneRows = kHopperFp8TileRows / kWarpSize;

  __device__ int col_of(int step) const { return (first_step_ + step) * kScaleCols; }

  // Eight lanes copy a row, and the warp eight rows at a time.
  __device__ void gather(const StageRing& ring, int step) const {
    const int col = col_of(step) + lane() % 8 * 16;
    const uint8_t* first = operands_.quantised.values + col;
    const uint32_t place =
        ring.input() + lane() / 8 * kTileRowBytes + (lane() % 8 ^ lane() / 8) * 16;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
#pragma unroll 1
      for (int row = i * kWarpSize; row < min(work_.rows, (i + 1) * kWarpSize); row += 8) {
#pragma unroll
        for (int down = 0; down < 8; down += 4) {
          const int source = __shfl_sync(kWholeWarp, sources_[i], row + down + lane() / 8);
          copy_async((place ^ down * 16) + (row + down) * kTileRowBytes,
                     first + int64_t{source} * k_, col < k_);
        }
      }
    }
  }

  __device__ static void copy_scale(float& to, const float* from) {
    copy_float_async(shared_address(&to), from);
  }

  WorkItem work_;
  const Operands& operands_;
  int steps_;         // 0 once the work has run out.
  int first_step_;    // Among the product's.
  int slice_steps_;   // Those of the input that belong to earlier slices.
  int second_panel_;  // Its distance from the first, in rows; 0 if it is past the last column.
  bool shared_;       // The other block of the pair has the same weights.
  int bytes_;
  const float* weight_scales_;
  int k_;
  bool gathers_;
  int sources_[kLaneRows];  // The input's rows for this lane's rows of the tile.
};

template <int kPanelRows>
__device__ int first_item(const Plan& plan) {
  return is_halved<kPanelRows>(plan) ? blockIdx.x / 2 : blockIdx.x;
}

// Setting up the stages and the copy engine takes long enough to count in a small product. So the
// consumers ask L2 for the early steps' weights, a row each.
template <int kPanelRows>
__device__ void prefetch_early(const Plan& plan, int consumer_warp) {
  const WorkList& list = plan.list;
  const Product& product = list.gemm.dense;
  const int row = lane() * kConsumerWarps + consumer_warp;
  const bool up = row >= list.item_cols;
  const int col = first_item<kPanelRows>(plan) * list.item_cols + (up ? row - kPanelRows : row);
  if (list.dense_tiles != 1 || row >= 2 * kPanelRows || col >= product.n) return;
  const int64_t weight_row = up ? product.n + col : col;
  const int first = Steps(product, is_halved<kPanelRows>(plan)).first * kScaleCols;
  prefetch(static_cast<const std::byte*>(product.weights) + weight_row * product.k + first,
           min(plan.early_steps * kScaleCols, product.k - first));
}

// The weights of a dense product can be fetched while the kernel before still runs. Returns for how
// many steps the block has done so.
template <int kPanelRows>
__device__ int fetch_early(const Plan& plan, int warp) {
  const int item = first_item<kPanelRows>(plan);
  if (item >= plan.list.dense_items) return 0;
  const TileLoader<kPanelRows, false> fetcher(plan, item);
  const int steps = min(plan.early_steps, fetcher.steps());
  StageRing ring(plan, warp);
#pragma unroll 1
  for (int step = warp; step < steps; step += kProducerWarps, ring.advance(kProducerWarps)) {
    if (elect_one()) fetcher.fetch_weights(ring, step);
  }
  return steps;
}

// A last round of few items leaves memory idle, since one block can read only twice its share. So
// only as many blocks work as make the rounds even.
__device__ inline int count_working_blocks(const WorkList& list) {
  constexpr int kMostEvenRounds = 4;  // With more, the last one counts for little.
  const int blocks = gridDim.x;
  if (list.gemm.used_tiles == nullptr || list.max_items() > kMostEvenRounds * blocks) return blocks;
  const int items = list.items_with(__ldcg(list.gemm.used_tiles));
  if (items <= blocks) return blocks;
  const int rounds = (items + blocks - 1) / blocks;
  // Those with a dense item have begun to fetch it.
  return max((items + rounds - 1) / rounds, min(list.dense_items, blocks));
}

// The warps take steps in turn, since a narrow step is multiplied sooner than one warp fetches it.
// They end with one more stage, whose work has no rows.
template <int kPanelRows, bool kPaired>
__device__ void produce(const Plan& plan, int warp, int early_steps) {
  StageRing ring(plan, warp);
  int step = warp;
  const int blocks = kPaired ? gridDim.x : count_working_blocks(plan.list);
  for (int item = first_item<kPanelRows>(plan); blockIdx.x < blocks;
       item += blocks, early_steps = 0) {
    const TileLoader<kPanelRows, kPaired> fetcher(plan, item);
    if (fetcher.steps() == 0) break;
#pragma unroll 1
    for (; step < fetcher.steps(); step += kProducerWarps, ring.advance(kProducerWarps)) {
      ring.wait_until_empty();
      fetcher.fetch(ring, step, step >= early_steps);
    }
    step -= fetcher.steps();
  }
  commit_copies();
  wait_for_copies<0>();
  if (step != 0) return;
  ring.wait_until_empty();
  if (lane() == 0) {
    ring.header().work.rows = 0;
    ring.header().full.arrive();
  }
  ring.header().full.arrive();
}

#endif

}  // namespace lockstep::cuda::fp8
