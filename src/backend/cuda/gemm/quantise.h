#pragma once

#include <cstdint>

#include "backend/cuda/gemm/grouped.h"

namespace lockstep::cuda {

// The input of a product in E4M3, with a row for each row of the output.
struct Fp8Input {
  uint8_t* values = nullptr;  // [rows, k]
  float* scales = nullptr;    // [groups of kScaleCols columns, rows]
  int rows = 0;
  ScaleFormat format = ScaleFormat::kFloat32;
};

inline Fp8Input quantised_input(const Product& product, int rows) {
  auto* values = static_cast<uint8_t*>(product.quantised);
  return {values, reinterpret_cast<float*>(values + int64_t{rows} * product.k), rows,
          product.input_scale_format};
}

// Rounds the inputs of both products, and gathers the routed one's rows as it goes. On Hopper.
void quantise_inputs(const Context& context, const GroupedGemm& gemm);

}  // namespace lockstep::cuda
