#pragma once

#include <bit>
#include <cstdint>
#include <limits>

#include "backend/cuda/context.h"

// Matrix products over tiles of rows, where each tile may have weights of its own. One launch
// serves a dense product, the experts of a layer, or both.
namespace lockstep::cuda {

enum class Epilogue : uint8_t {
  kStore,
  kStoreFloat,  // Not from run_hopper().
  kGated,       // The weights have 2n rows, gate then up; out = silu(gate) * up.
};

// The columns that share a scale, in regular FP8 weights and in quantised inputs.
inline constexpr int kScaleCols = 128;

enum class Format : uint8_t {
  kBf16,
  kFp8,       // Blocks have kScaleCols columns and 8 rows or more; 16 divides k, and 8 divides n.
  kFp8ByRow,  // The same, but each row has scales of its own.
  kIrregularFp8,  // Any other.
  kInt4,          // The rest have GroupScales, and kFourBitColumnUnit divides k.
  kInt4WithZeroPoints,
  kMxfp4,
  kMxfp4W4A8,  // Its input may be rounded to FP8.
  kNvfp4,
};

constexpr bool is_four_bit(Format format) {
  return format >= Format::kInt4;
}

// Whether Fp8Operand multiplies by it.
constexpr bool is_regular_fp8(Format format) {
  return format == Format::kFp8 || format == Format::kFp8ByRow;
}

// Four-bit codes, their scales and their zero points lie in bands of rows, and within a band run
// after run or group after group, so that those of a few columns are close together. A matrix whose
// rows kBandRows does not divide has bands of one.
inline constexpr int kBandRows = 16;

constexpr int band_shift_of(int64_t rows) {
  return rows % kBandRows == 0 ? std::countr_zero<uint32_t>(kBandRows) : 0;
}

constexpr int64_t banded_place(int64_t row, int group, int row_groups, int band_shift) {
  return (((row >> band_shift) * row_groups + group) << band_shift) +
         (row & ((1 << band_shift) - 1));
}

// Where the 16 bytes of a run of kFourBitColumnUnit codes are. Within a band, the rows of each of
// four runs have another order, which spreads loads from shared memory over all banks.
constexpr int64_t place_of_run(int64_t row, int run, int row_runs, int band_shift) {
  return banded_place(row ^ (run % 4 * 2 & ((1 << band_shift) - 1)), run, row_runs, band_shift);
}

// One for each group. The groups divide k. INT4's scales are bfloat16.
struct GroupScales {
  const void* values = nullptr;
  const uint8_t* zero_points = nullptr;  // If the format has them.
  // An INT4 group has kFourBitColumnUnit << run_shift columns. Both of NVFP4's scales for
  // kFourBitColumnUnit columns count as one.
  int run_shift = 0;
  int band_shift = 0;
  const uint8_t* row_peaks = nullptr;  // Only in Format::kMxfp4W4A8. See four_bit::RowPeaks.

  constexpr int row_groups(int k) const { return k / kFourBitColumnUnit >> run_shift; }
  // Of the columns from run * kFourBitColumnUnit on.
  constexpr uint32_t place(int row, int run, int k) const {
    return static_cast<uint32_t>(banded_place(row, run >> run_shift, row_groups(k), band_shift));
  }
};

struct BlockScales {
  const float* values = nullptr;
  int stride = 0;
  int row_shift = 0;  // The logarithms of a block's sizes.
  int col_shift = 0;

  constexpr const float* of_row(int weight_row) const {
    return values + int64_t{weight_row >> row_shift} * stride;
  }
};

// out[rows, n] = in[rows, k] * weights[n, k]^T, where `in` is bfloat16. k is a multiple of 8, and
// so is n unless the streaming kernel merely stores.
struct Product {
  const void* in = nullptr;
  const void* weights = nullptr;
  void* out = nullptr;
  int n = 0;
  int k = 0;
  Format format = Format::kBf16;
  BlockScales scales;         // FP8's, or the tensor scales of NVFP4.
  void* quantised = nullptr;  // Room for quantised_bytes() of the rows of `out`.
  ScaleFormat input_scale_format = ScaleFormat::kFloat32;
  void* rounded = nullptr;  // Optional: all rows of `in`, already quantised.
  GroupScales groups;
  float limit = std::numeric_limits<float>::infinity();  // If gated; as in op::MlpWeights.
  // A row of `in` has so many slices of k columns, each for its own n / slices columns of `out`.
  // Only the streaming kernel and Hopper's FP8 one take more than one, in a dense product.
  int slices = 1;
  bool fp4_inputs = false;  // Whether its weights suit blackwell/native.h.

  constexpr int in_cols() const { return slices * k; }
};

Format four_bit_format_of(const WeightFormat& format);

// Without a weight, the product has no columns.
Product product_of(const Context& context, const void* in, BufferId weight, void* out, int n,
                   void* quantised);

// What `rows` of input take in FP8 with their scales; less than in bfloat16, and 0 unless needed.
int64_t quantised_bytes(const Program& program, BufferId weight, int64_t rows);

// Consecutive rows that go to one expert.
struct alignas(16) Tile {
  int32_t expert;
  int32_t first_row;
  int32_t rows;
  int32_t siblings;  // The expert's other tiles.
};

// If it has both products, they have the same format.
struct GroupedGemm {
  Epilogue epilogue = Epilogue::kStore;
  Product dense;
  int dense_rows = 0;  // May be 0.
  // Beside experts: whether `dense.in` is complete when the kernel starts. See Overlap::kHoldsNext.
  bool dense_input_ready = false;
  // The streaming kernel can cut k into parts, for a bfloat16 product that is dense and not gated.
  // Each part has sums of its own, so `out` is [parts, dense_rows, n].
  int parts = 1;

  Product routed;  // The weights of `experts` experts follow one another.
  int experts = 0;
  // Those in use come first, and the rest have no rows. A gated product lets no kernel start
  // before it has entered its op, so those after it may read them before enter_op().
  const Tile* tiles = nullptr;
  bool follows_gated = false;            // Whether such a product has come since they were written.
  int max_tiles = 0;                     // May be 0.
  const int32_t* used_tiles = nullptr;   // On the device: how many have rows.
  const int32_t* source_rows = nullptr;  // Optional: the row of routed.in for each row of a tile.
  int32_t* claimed = nullptr;       // Optional: two zeros, with which blocks share out the work.
  const int32_t* places = nullptr;  // [tokens, top_k]: each choice's row of routed.out, or -1.
  int tokens = 0;
  int top_k = 0;
  int max_places = 0;
  int mean_rows = 0;  // That an expert gets by chance, rounded down.

  // Optional: weights of the next product, which the streaming kernel pulls into L2 if it has to
  // wait. A multiple of 16 bytes.
  const void* upcoming = nullptr;
  int upcoming_bytes = 0;

  constexpr bool gated() const { return epilogue == Epilogue::kGated; }
  constexpr const Product& any_product() const { return max_tiles > 0 ? routed : dense; }
  constexpr Format format() const { return any_product().format; }
  constexpr GroupedGemm dense_part() const {
    return {.epilogue = epilogue, .dense = dense, .dense_rows = dense_rows};
  }
};

// The height of all tiles but the last, a multiple of `unit`, when `rows` are cut evenly into tiles
// of at most `most`.
constexpr int even_tile_rows(int rows, int most, int unit = 16) {
  const int tiles = (rows + most - 1) / most;
  const int even = ((rows + tiles - 1) / tiles + unit - 1) / unit * unit;
  return even < most ? even : most;
}

// For few rows, where only the reading of weights counts. These two run on every GPU, and leave
// the input in bfloat16. The second is for irregular FP8.
inline constexpr int kStreamingTileRows = 8;
inline constexpr int kStreamingDepth = 2048;  // The bfloat16 columns that it asks for at once.
void run_streaming(const Context& context, const GroupedGemm& gemm);
void run_irregular(const Context& context, const GroupedGemm& gemm);

// Persistent kernels take longer to start and to end, which pays for more weights than this.
constexpr int64_t few_weights(const Context& context) {
  return int64_t{context.multiprocessors} * (384 << 10);
}
// As run_streaming(), but persistent, on Hopper, and for Format::kFp8. Both products have the same
// k, which kScaleCols divides.
void run_fp8_few_rows(const Context& context, const GroupedGemm& gemm);

// For many rows, on Hopper. The second rounds the input to FP8, with a scale for every kScaleCols
// columns of a row.
inline constexpr int kHopperTileRows = 192;
void run_hopper(const Context& context, const GroupedGemm& gemm);
// The bits of run_hopper(), for small products. Those that are gated or routed have at most so many
// tokens.
inline constexpr int kMostThinExpertRows = 8;
void run_thin(const Context& context, const GroupedGemm& gemm);
inline constexpr int kHopperFp8TileRows = 128;
void run_hopper_fp8(const Context& context, const GroupedGemm& gemm);
// Runs a gated product and then `down`, whose input is its output. Where it can, the first writes
// that straight into down's Product::quantised, and leaves its own `out` alone.
void run_hopper_fp8_mlp(const Context& context, const GroupedGemm& gate_up,
                        const GroupedGemm& down);

// For many rows, on any GPU. It leaves the input in bfloat16.
inline constexpr int kPortableTileRows = 128;
void run_portable(const Context& context, const GroupedGemm& gemm);

// For four-bit weights, on any GPU. Their products have the same k and the same groups. The first
// takes tiles of kStreamingTileRows. The second is persistent, stores no floats, and kBandRows must
// divide its n. On Hopper it rounds the input of experts in Format::kMxfp4W4A8 to FP8, if
// kScaleCols divides k.
void run_four_bit_streaming(const Context& context, const GroupedGemm& gemm);
inline constexpr int kFourBitTileRows = 128;    // On Hopper.
inline constexpr int kFourBitLowTileRows = 64;  // Up to here it has more warps.
inline constexpr int kFourBitRowUnit = 32;
inline constexpr int kFourBitPanelRows = 256;  // The weight rows of one block.
void run_four_bit_tall(const Context& context, const GroupedGemm& gemm, int tile_rows);

// Finishes a dense gated product whose sums are at hand, as [dense_rows, 2n].
void run_gate(const Context& context, const GroupedGemm& gemm, const float* sums);

// The height of the tiles of this GPU's best kernel for many rows.
int tall_tile_rows(const Context& context, Format format);
// The lowest that holds so many rows, if any does. Lower tiles leave room for more stages.
int four_bit_tile_rows(const Context& context, int rows);
// What that kernel's cost rounds a tile's rows up to.
int tile_row_unit(const Context& context, Format format);

// Runs the kernel for the product's format and for tiles of this height.
void run_grouped(const Context& context, const GroupedGemm& gemm, int tile_rows);

}  // namespace lockstep::cuda
