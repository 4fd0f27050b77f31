#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "backend/cuda/gemm/grouped.h"

// Dense products of a decode step, whose time is mostly latency, on Hopper. Their weights wait in
// shared memory for the input, which stays bfloat16.
namespace lockstep::cuda::small {

inline constexpr int kPanelRows = 64;  // The weight rows of one warpgroup.
inline constexpr int kWarpRows = 16;
inline constexpr int kMostTileRows = 64;
inline constexpr int kMostParts = 8;   // The largest cluster that needs no special launch.
inline constexpr int kMostSteps = 32;  // Of kScaleCols columns, in one part.
inline constexpr int kMostProducts = 2;

// A cluster computes kPanelRows columns of the output for a tile of rows.
struct Shape {
  int tile_rows;     // 8, 16, 32 or 64.
  int parts;         // Of k, one for each block of a cluster.
  int shared_bytes;  // The most that a block may take, but for its barriers.
};

// A block has one of gate and one of up, or a single one.
constexpr int panels_of(const GroupedGemm& gemm) {
  return gemm.gated() ? 2 : 1;
}

constexpr int weight_size(const Product& product) {
  return product.format == Format::kBf16 ? 2 : 1;
}

// A step's input and weights.
constexpr int stage_bytes(const GroupedGemm& gemm, int tile_rows) {
  return (2 * tile_rows + panels_of(gemm) * kPanelRows * weight_size(gemm.dense)) * kScaleCols;
}

// As many as the registers of a multiprocessor hold.
constexpr int most_resident_blocks(int tile_rows, int panels) {
  return (tile_rows < kMostTileRows ? 3 : 2) - (panels - 1);
}

// These take the dense products of one launch. If there are two, they have the same input, neither
// slices it, and only the first may be gated.
using Products = std::span<const GroupedGemm>;

bool has_kernel(const GroupedGemm& gemm);
int64_t weight_bytes(Products gemms);
// Whether run() takes them, and is the fastest way.
bool suits(const Context& context, Products gemms);
// The same for one plain product by this weight.
bool suits(const Context& context, BufferId weight, int rows);
Shape choose_shape(const Context& context, Products gemms);
// It takes any Overlap.
void run(const Context& context, Products gemms);

}  // namespace lockstep::cuda::small
