#pragma once

#include "backend/cuda/divisor.h"
#include "backend/cuda/gemm/grouped.h"
#include "backend/cuda/launch.cuh"
#include "base/range.h"

// How every product kernel numbers its work, and what their epilogues share.
namespace lockstep::cuda {

// What a block computes at a time: some columns of the output for the rows of one tile.
struct WorkItem {
  int rows;  // 0 once the work has run out.
  int first_row;
  int first_col;
  int weight_row;  // Of first_col, counted through all experts.
  bool routed;
  bool alone;  // No other item reads its weights.
};

// Numbers the work of a GroupedGemm, the dense product's first. Items that read the same weights
// are close together, so that all but one find them in L2.
struct WorkList {
  // A dense product is done a band of tiles at a time, so that L2 keeps their input too.
  static constexpr int kBandTiles = 16;

  GroupedGemm gemm;
  int item_cols;
  int dense_tile_rows = 0;
  int dense_tiles = 0;
  int dense_items = 0;
  Divisor band_items;
  Divisor last_band_tiles;
  Divisor tile_items;  // Of a routed tile.
  Divisor slice_cols;  // Of the dense product's output.

  WorkList(const GroupedGemm& grouped, int tile_rows, int cols)
      : gemm(grouped), item_cols(cols), tile_items(ceil_div(gemm.routed.n, cols)) {
    if (gemm.dense_rows == 0) return;
    dense_tile_rows = even_tile_rows(gemm.dense_rows, tile_rows);
    dense_tiles = ceil_div(gemm.dense_rows, dense_tile_rows);
    dense_items = dense_tiles * ceil_div(gemm.dense.n, cols);
    band_items = Divisor(kBandTiles * ceil_div(gemm.dense.n, cols));
    last_band_tiles = Divisor(dense_tiles % kBandTiles);
    slice_cols = Divisor(gemm.dense.n / gemm.dense.slices);
  }

  constexpr int items_with(int tiles) const { return dense_items + tiles * tile_items.value(); }
  constexpr int max_items() const { return items_with(gemm.max_tiles); }

  __device__ const Product& product_of(const WorkItem& work) const {
    return work.routed ? gemm.routed : gemm.dense;
  }

  __device__ WorkItem operator[](int item) const {
    if (item < dense_items) {
      const int first_tile = item / band_items * kBandTiles;
      const int in_band = item % band_items;
      const bool whole = first_tile + kBandTiles <= dense_tiles;
      const int across = whole ? in_band / kBandTiles : in_band / last_band_tiles;
      const int down = whole ? in_band % kBandTiles : in_band % last_band_tiles;
      const int first_row = (first_tile + down) * dense_tile_rows;
      const int first_col = across * item_cols;
      const int rows = min(dense_tile_rows, gemm.dense_rows - first_row);
      return {rows, first_row, first_col, first_col, false, dense_tiles == 1};
    }
    if (item >= max_items()) return {};
    item -= dense_items;
    const int4 bits = __ldcg(reinterpret_cast<const int4*>(gemm.tiles + item / tile_items));
    const Tile tile{bits.x, bits.y, bits.z, bits.w};
    const int first_col = item % tile_items * item_cols;
    const int expert_rows = gemm.routed.n * (gemm.gated() ? 2 : 1);
    return {tile.rows, tile.first_row,    first_col, tile.expert * expert_rows + first_col,
            true,      tile.siblings == 0};
  }

  // See Product::slices.
  __device__ int slice_of(const WorkItem& work) const {
    return work.routed ? 0 : work.first_col / slice_cols;
  }

  // Whether the tiles may be read only after enter_op().
  constexpr bool needs_routing() const {
    return gemm.max_tiles > 0 && gemm.gated() && !gemm.follows_gated;
  }

  // For a row of an item's weights, of which those of gate come before those of up. Rows past the
  // edge give some row that exists.
  __device__ int weight_row(const WorkItem& work, int row) const {
    const int n = product_of(work).n;
    const int half = gemm.gated() && row >= item_cols;
    const int col = row - half * item_cols;
    return work.weight_row + half * n + (work.first_col + col < n ? col : 0);
  }

  // The row of the product's input that gives row `row` of the work.
  __device__ int source_row(const WorkItem& work, int row) const {
    row += work.first_row;
    return work.routed && gemm.source_rows != nullptr ? __ldcg(gemm.source_rows + row) : row;
  }

  // silu(x) = h + h * tanh(h), where h = x / 2. This takes the slow unit for special functions
  // once, and its tanh is eight times as exact as bfloat16.
  __device__ float gate(const WorkItem& work, float gate_sum, float up_sum) const {
    const float limit = product_of(work).limit;
    // Unlike fminf() and fmaxf(), these keep a NaN.
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate_sum) : "f"(limit));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(up_sum) : "f"(limit));
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(up_sum) : "f"(-limit));
    const float half = gate_sum / 2;
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half));
    return (half + half * tanh) * up_sum;
  }

  // Stores one element of the work.
  __device__ void store(const WorkItem& work, int row, int col, float value) const {
    const Product& product = product_of(work);
    const int64_t index = int64_t{work.first_row + row} * product.n + work.first_col + col;
    if (gemm.epilogue == Epilogue::kStoreFloat) {
      static_cast<float*>(product.out)[index] = value;
    } else {
      static_cast<bf16*>(product.out)[index] = __float2bfloat16(value);
    }
  }
};

// For threads that do what they can before they enter the op.
struct LateEntry {
  Stamp stamp;
  bool entered = false;

  __device__ void enter() {
    if (!entered) enter_op(stamp);
    entered = true;
  }
};

// A position in a ring of pipeline stages, with the parity of their barriers' current phase.
struct StageCursor {
  int stage = 0;
  int parity = 0;

  __device__ void advance(int stages, int steps = 1) {
    stage += steps;
    if (stage < stages) return;
    stage -= stages;
    parity ^= 1;
  }
};

}  // namespace lockstep::cuda
