#pragma once

#include <cstdint>

#include "program/weight_format.h"

// A group of weights as 32-bit words. The result is the same on every processor.
//
// int8: a float32 scale, then 64 codes from 1 to 255. A weight is scale * (code - 128).
// int4: a bfloat16 scale and, above it, a bfloat16 offset; then 32 codes from 0 to 15. A weight is
//   scale * code + offset. A word has four codes in its bytes' low halves, the next four above.
namespace lockstep::cpu {

// Both take group_cols() values and group_bytes() of words.
void quantize_group(Quantization quantization, const float* values, uint32_t* words);
void dequantize_group(Quantization quantization, const uint32_t* words, float* values);

}  // namespace lockstep::cpu
