#pragma once

#include <cstdint>

#include "backend/cpu/kernels.h"

// Products that round their inputs too, so that one instruction does two to four times the work.
//
// A row of weights is a run of groups, and a group a run of 32-bit words: see quantize.h, or else
// 32 bfloat16 in order. A panel holds the first word of each of its rows, then the second, and so
// on. Each output so has a lane to itself, and no sum ever crosses lanes.
namespace lockstep::cpu {

// A multiple of every kernel's group_cols.
inline constexpr int64_t kWidestGroup = 64;
// Inputs are rounded in blocks of this many, since one large value costs its whole block precision.
inline constexpr int kBlockCols = 32;

struct NarrowKernel {
  int64_t panel;  // Divides kWidestPanel.
  int64_t group_cols;
  int64_t group_words;   // Of weights,
  int64_t input_floats;  // and the room that a group of inputs takes; at most group_cols.

  // Rounds a row of inputs into a form of the kernel's own. `out` may be `in`. For integer weights,
  // each value becomes the nearest multiple of 1/127 of the largest magnitude in its block, or of a
  // little more.
  void (*round)(const float* in, int64_t count, float* out);
  // Like Kernels::multiply, on rounded rows. The depth counts groups, and panel_stride words.
  void (*multiply)(const InRows& in, const Panels& weights, const OutRows& out);
};

// Each is defined only for its own architecture, and runs only where the processor has what its
// name says.
extern const NarrowKernel kPortableInt8, kPortableInt4;
extern const NarrowKernel kAvx2Int8, kAvx2Int4;
extern const NarrowKernel kAvx512VnniInt8, kAvx512VnniInt4;
extern const NarrowKernel kAvx512Bf16;
extern const NarrowKernel kNeonDotInt8, kNeonDotInt4;

}  // namespace lockstep::cpu
