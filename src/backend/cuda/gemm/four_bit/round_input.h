#pragma once

#include "backend/cuda/gemm/grouped.h"

// The input of experts that multiply MXFP4 by FP8. It lies in Product::quantised: a row of E4M3 for
// each place, in the order of columns that Fp8Fragments needs, and then each row's scale.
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

// Of the routed product, whose k kScaleCols divides.
void round_input(const Context& context, const GroupedGemm& gemm, int tile_rows);

}  // namespace lockstep::cuda::four_bit
