#pragma once

#include <cstdint>

#include "backend/cuda/context.h"

// Matrix products over tiles of rows, where each tile may have weights of its own. One launch
// serves a dense product, the experts of a layer, or both.
namespace lockstep::cuda {

enum class Epilogue : uint8_t {
  kStore,
  kStoreFloat,  // Only from the streaming kernel.
  kGated,       // The weights have 2n rows, gate then up; out = silu(gate) * up.
};

// out[rows, n] = in[rows, k] * weights[n, k]^T in bfloat16. k is a multiple of 8, and so is n
// unless the streaming kernel merely stores.
struct Product {
  const void* in = nullptr;
  const void* weights = nullptr;
  void* out = nullptr;
  int n = 0;
  int k = 0;
};

// Consecutive rows that go to one expert.
struct alignas(16) Tile {
  int32_t expert;
  int32_t first_row;
  int32_t rows;
};

struct GroupedGemm {
  Epilogue epilogue = Epilogue::kStore;
  Product dense;
  int dense_rows = 0;  // May be 0.

  Product routed;  // The weights of `experts` experts follow one another.
  int experts = 0;
  // Those in use come first, and the rest have no rows. Unless the product is gated, they are read
  // before enter_op(), so a gated product over the same tiles must come just before.
  const Tile* tiles = nullptr;
  int max_tiles = 0;                     // May be 0.
  const int32_t* source_rows = nullptr;  // Optional: the row of routed.in for each row of a tile.
  int32_t* claimed = nullptr;            // Optional: a zero, with which blocks share out the work.

  // Optional: weights of the next product, which the streaming kernel pulls into L2 if it has to
  // wait. A multiple of 16 bytes.
  const void* upcoming = nullptr;
  int upcoming_bytes = 0;
};

// The height of all tiles but the last when `rows` are cut evenly into tiles of at most `most`.
constexpr int even_tile_rows(int rows, int most) {
  constexpr int kUnit = 16;
  const int tiles = (rows + most - 1) / most;
  const int even = ((rows + tiles - 1) / tiles + kUnit - 1) / kUnit * kUnit;
  return even < most ? even : most;
}

// For few rows, where only the reading of weights counts. It runs on every GPU.
inline constexpr int kStreamingTileRows = 8;
void run_streaming(const Context& context, const GroupedGemm& gemm);

// For many rows, on Hopper.
inline constexpr int kHopperTileRows = 192;
void run_hopper(const Context& context, const GroupedGemm& gemm);

}  // namespace lockstep::cuda
