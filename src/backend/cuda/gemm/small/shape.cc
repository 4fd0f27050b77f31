#include <algorithm>
#include <bit>
#include <limits>

#include "backend/cuda/gemm/small/small.h"
#include "base/range.h"

namespace lockstep::cuda::small {
namespace {

// The most bytes of weights, for each multiprocessor, with which the other kernels are slower. FP8
// has fewer, since those round many rows of input instead of widening the weights.
int64_t most_bytes(Products gemms) {
  const int rows = gemms[0].dense_rows;
  const bool fp8 = gemms[0].format() == Format::kFp8 && gemms.back().format() == Format::kFp8;
  if (rows > 2 * kMostTileRows) return 0;
  if (gemms.size() > 1) return (fp8 ? 128 : 256) << 10;
  if (rows > kMostTileRows) return (fp8 ? 16 : 64) << 10;
  if (rows > 16) return (fp8 ? 40 : 256) << 10;
  return (fp8 ? 128 : 256) << 10;
}

// For one tile of rows and bfloat16 the streaming kernel is as fast, unless it has few blocks, or
// can fetch too little ahead.
bool streams_well(const Context& context, const GroupedGemm& gemm) {
  constexpr int64_t kMostBytes = 128 << 10;  // For each multiprocessor.
  return gemm.dense_rows <= kStreamingTileRows && gemm.format() == Format::kBf16 &&
         2 * gemm.dense.n * panels_of(gemm) > kWarpRows * context.multiprocessors &&
         weight_bytes({&gemm, 1}) <= kMostBytes * context.multiprocessors;
}

}  // namespace

bool has_kernel(const GroupedGemm& gemm) {
  const Product& product = gemm.dense;
  // A warp's rows have one scale.
  const bool fp8 = product.format == Format::kFp8 && (1 << product.scales.row_shift) >= kWarpRows &&
                   (!gemm.gated() || product.n % kWarpRows == 0);
  return (fp8 || product.format == Format::kBf16) && product.n % 2 == 0 &&
         product.k <= kMostParts * kMostSteps * kScaleCols &&
         (product.slices == 1 || product.k % kScaleCols == 0);
}

int64_t weight_bytes(Products gemms) {
  int64_t bytes = 0;
  for (const GroupedGemm& gemm : gemms) {
    bytes += int64_t{gemm.dense.n} * panels_of(gemm) * gemm.dense.k * weight_size(gemm.dense);
  }
  return bytes;
}

bool suits(const Context& context, Products gemms) {
  return context.generation == kHopper && !context.program.deterministic &&
         std::ranges::all_of(gemms, has_kernel) &&
         weight_bytes(gemms) <= most_bytes(gemms) * context.multiprocessors &&
         (gemms.size() > 1 || !streams_well(context, gemms[0]));
}

bool suits(const Context& context, BufferId weight, int rows) {
  const auto n = static_cast<int>(context.program[weight].capacity);
  const GroupedGemm gemm{.dense = product_of(context, nullptr, weight, nullptr, n, nullptr),
                         .dense_rows = rows};
  return suits(context, {&gemm, 1});
}

// More parts mean fewer steps for each block, but more sums to exchange, and blocks that share a
// multiprocessor. Costs count the time of a lone block's step.
Shape choose_shape(const Context& context, Products gemms) {
  constexpr double kNeighbourCost = 0.3;
  constexpr double kExchangeCost = 1.0 / 32;  // For each row of a tile.
  constexpr int kFewSteps = 6;
  constexpr int kMultiprocessorBytes = 224 << 10;
  const GroupedGemm& first = gemms[0];
  const int tile_rows =
      std::clamp<int>(std::bit_ceil<uint32_t>(first.dense_rows), 8, kMostTileRows);
  const int64_t steps = ceil_div(first.dense.k, kScaleCols);
  int64_t clusters = 0;
  for (const GroupedGemm& gemm : gemms) {
    clusters += ceil_div(gemm.dense.n, kPanelRows) * ceil_div(gemm.dense_rows, tile_rows);
  }
  const int64_t resident = most_resident_blocks(tile_rows, panels_of(first));
  Shape best{};
  double least = std::numeric_limits<double>::infinity();
  for (auto parts = static_cast<int>(ceil_div(steps, kMostSteps));
       parts <= std::min<int64_t>(kMostParts, steps); ++parts) {
    // A cluster lies within one group of multiprocessors, so larger ones leave some unused.
    const int64_t room = context.multiprocessors - (parts > 2 ? context.multiprocessors / 6 : 0);
    const int64_t crowd = ceil_div(clusters * parts, room);
    const int64_t together = std::min(crowd, resident);
    const double cost =
        static_cast<double>(ceil_div(steps, parts)) * (1 + kNeighbourCost * (together - 1)) +
        (parts > 1 ? kExchangeCost * together * tile_rows : 0);
    if (cost * ceil_div(crowd, resident) >= least) continue;
    least = cost * ceil_div(crowd, resident);
    // A lone block leaves half for the next kernel, unless it has many steps.
    const int64_t sharers = std::max<int64_t>(together, ceil_div(steps, parts) > kFewSteps ? 1 : 2);
    best = {tile_rows, parts, static_cast<int>(kMultiprocessorBytes / sharers)};
  }
  return best;
}

}  // namespace lockstep::cuda::small
