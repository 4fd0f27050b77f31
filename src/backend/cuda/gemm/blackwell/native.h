#pragma once

#include "backend/cuda/gemm/grouped.h"
#include "program/native_fp4.h"

// Products of NVFP4 weights on Blackwell's FP4 tensor cores, whose input is rounded to NVFP4 too.
namespace lockstep::cuda {

// One tile holds all rows of an expert.
inline constexpr int kNativeFp4TileRows = 1 << 30;

// `rows` are those that each matrix usually gets.
inline bool takes_native_fp4(const Context& context, const Product& product, int rows,
                             Epilogue epilogue = Epilogue::kStore) {
  return !context.native_fp4.scratch.empty() && product.fp4_inputs && rows >= kLeastNativeFp4Rows &&
         epilogue != Epilogue::kStoreFloat;
}

// For a dense product or for experts, not both. An expert has one tensor scale, or one each for
// gate and up. It uses Context::workspace.
void run_native_fp4(const Context& context, const GroupedGemm& gemm);

}  // namespace lockstep::cuda
