#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/tensor_index.h"
#include "program/weight_format.h"

// Recognises how a checkpoint holds a weight, from its tensors alone. For a matrix "x" of N rows
// and K columns, in groups of G:
//
//                          values                      scales
//   DeepSeek's FP8         weight E4M3 [N, K]          weight_scale_inv or scale, by block
//   compressed FP8         weight E4M3 [N, K]          weight_scale, by block, row or tensor
//   DeepSeek's MXFP4       weight I8 [N, K/2]          scale E8M0 [N, K/32]
//   compressed MXFP4       weight_packed U8 [N, K/2]   weight_scale U8 [N, K/32]
//   ModelOpt's NVFP4       weight U8 [N, K/2]          weight_scale E4M3 [N, K/16], weight_scale_2
//   compressed NVFP4       weight_packed U8 [N, K/2]   the same, and weight_global_scale
//   compressed INT4        weight_packed I32 [N, K/8]  weight_scale [N, K/G], and perhaps
//                                                      weight_zero_point I32 [N/8, K/G]
//   AWQ                    qweight I32 [K, N/8]        scales [K/G, N], qzeros I32 [K/G, N/8]
//
// Despite its name, weight_scale_inv multiplies the values. weight_global_scale divides them.
// NVFP4 may also have a scale for its input: input_scale, or input_global_scale, which divides.
namespace lockstep {

struct StoredWeight {
  WeightFormat format;  // One scale for a row or a tensor is a block of that size.
  const IndexedTensor* values = nullptr;
  const IndexedTensor* scales = nullptr;  // This and the next three may be null.
  const IndexedTensor* zero_points = nullptr;
  const IndexedTensor* tensor_scale = nullptr;
  const IndexedTensor* input_scale = nullptr;
  bool tensor_scale_divides = false;  // Then so does the input's.
  bool is_awq = false;
};

// `name` and `shape` are those of the unquantised tensor. Throws an input error that names the
// tensor unless all are there, in shapes and types that fit.
StoredWeight find_weight(const TensorIndex& index, const std::string& name,
                         const std::vector<int64_t>& shape);

// Of an NVFP4 matrix. Null unless it is one floating number.
const IndexedTensor* find_input_scale(const TensorIndex& index, std::string_view module);

// Whether a buffer of the format `held` can take such a weight without changing its values.
bool can_hold(const WeightFormat& held, const WeightFormat& stored);

}  // namespace lockstep
