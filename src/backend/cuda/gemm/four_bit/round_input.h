#pragma once

#include "backend/cuda/gemm/grouped.h"

// The input of experts that multiply MXFP4 by FP8. It lies in Product::quantised: a row of E4M3 for
// each place, in the order of columns that Fp8Fragments needs, and then each row's scale. For few
// tokens, a gated product has a row for each token instead, and gathers those.
namespace lockstep::cuda::four_bit {

// 0 for weights of any other kind.
inline int64_t rounded_bytes(const Buffer& weight, int64_t rows) {
  if (weight.format.input_element != Element::kE4M3) return 0;
  return rows * (weight.cols + size_of(DType::kF32));
}

inline float* rounded_scales(const GroupedGemm& gemm) {
  return reinterpret_cast<float*>(static_cast<std::byte*>(gemm.routed.quantised) +
                                  int64_t{gemm.max_places} * gemm.routed.k);
}

inline constexpr int kMostRoundedCols = 16384;

// Whether run_four_bit_tall() rounds the input.
constexpr bool suits_fp8(const Context& context, const GroupedGemm& gemm) {
  const Product& product = gemm.routed;
  return context.generation == kHopper && product.format == Format::kMxfp4W4A8 &&
         product.n % kScaleCols == 0 && product.k % kScaleCols == 0 &&
         product.k <= kMostRoundedCols;
}

// A row for each token needs no routing. The kernel that groups must then hold the next one.
constexpr bool rounds_beside_grouping(const Context& context, const GroupedGemm& gemm,
                                      int tile_rows) {
  constexpr int kMostTokens = 1024;  // Of more, few are for this rank.
  return suits_fp8(context, gemm) && gemm.gated() && gemm.tokens <= kMostTokens &&
         tile_rows > kStreamingTileRows && tile_rows <= kFourBitLowTileRows;
}

// Of the routed product.
void round_input(const Context& context, const GroupedGemm& gemm, int tile_rows);

}  // namespace lockstep::cuda::four_bit
