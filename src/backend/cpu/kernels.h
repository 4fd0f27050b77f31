#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "program/weight_format.h"

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define LOCKSTEP_UNROLL _Pragma("GCC unroll 8")

// With narrow/, all the code that depends on the instruction set. A kernel runs on the calling
// thread, and what it computes for a row does not depend on the other rows, down to the last bit.
namespace lockstep::cpu {

// A multiple of every instruction set's panel width, and so of its vector length.
inline constexpr int64_t kWidestPanel = 32;
// Of one task's part of a product, and of any Panels in FP8 or in four bits.
inline constexpr int64_t kMostTaskOutputs = 4 * kWidestPanel;

inline constexpr int64_t kNoiseRun = 128;

// Rows of float32 to read: row i is at data + (index ? index[i] : i) * stride.
struct InRows {
  const float* data = nullptr;
  int64_t stride = 0;
  int64_t count = 0;
  const int32_t* index = nullptr;

  const float* operator[](int64_t i) const { return data + (index ? index[i] : i) * stride; }
  InRows slice(int64_t first, int64_t rows) const {
    return index ? InRows{data, stride, rows, index + first}
                 : InRows{data + first * stride, stride, rows};
  }
};

struct OutRows {
  float* data = nullptr;
  int64_t stride = 0;

  std::span<float> whole(int64_t i) const { return {(*this)[i], (*this)[i + 1]}; }
  float* operator[](int64_t i) const { return data + i * stride; }
};

// FP8 weight (o, d) stands for its value times data[(first_row + o) / block_rows * stride +
// d / block_cols]. Both block sizes are powers of two.
struct BlockScales {
  const float* data = nullptr;
  int64_t stride = 0;
  int64_t block_rows = 0;
  int64_t block_cols = 0;
  int64_t first_row = 0;
};

// A matrix of `outputs` x `depth` weights, cut into panels of Kernels::panel outputs. The weights
// of one panel at one depth lie together: in order, except that bfloat16 interleaves the two
// halves, so that one shift and one mask widen a whole vector. Strides count elements.
struct Panels {
  const std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t outputs = 0;  // The last panel is read in full all the same.
  int64_t depth = 0;
  int64_t depth_stride = 0;
  int64_t panel_stride = 0;
  BlockScales scales;
};

// Four-bit weights. The depth of `codes` counts words, and that of the next two groups.
struct FourBitPanels {
  WeightFormat format;
  Panels codes;
  Panels scales;
  Panels zero_points;                    // Without data if the format has none.
  const float* tensor_scales = nullptr;  // For each output, in whole panels.
};

struct NarrowKernel;

struct Kernels {
  const char* name;
  int64_t panel;  // Two vectors of float32.

  // out[r][o] = (add ? out[r][o] : 0) + the sum over d of in[r][d] * weights(o, d).
  void (*multiply)(const InRows& in, const Panels& weights, const OutRows& out, bool add);
  // The same, without `add`, for at most four panels.
  void (*multiply_four_bit)(const InRows& in, const FourBitPanels& weights, const OutRows& out);
  // out[q][k] = queries[q] . keys[k], without indices. `depth` is whole panels, and `keys` can be
  // read, and `out` written, up to the next multiple of 4 keys.
  void (*score)(const InRows& queries, const InRows& keys, int64_t depth, const OutRows& out);

  float (*dot)(const float* a, const float* b, int64_t count);
  // NaN if any value is NaN or plus infinity.
  float (*largest)(const float* values, int64_t count);
  // out = exp((in - shift) * scale), whose sum it returns. No exponent may be positive.
  double (*exponentiate)(const float* in, float shift, float scale, float* out, int64_t count);
  // gate = silu(gate) * up
  void (*gate)(float* gate, const float* up, int64_t count);
  void (*widen_bf16)(const uint16_t* in, float* out, int64_t count);
  // NaN may become 480 times the scale.
  void (*widen_fp8)(const int8_t* in, float scale, float* out, int64_t count);
  // At least the largest random_unit() of kNoiseRun counters from `first` on, and barely more.
  double (*bound_noise)(uint64_t key, uint64_t first);

  const NarrowKernel* int8 = nullptr;
  const NarrowKernel* int4 = nullptr;
  const NarrowKernel* bf16 = nullptr;  // Null on most processors.
};

// For the best instruction set that this processor has.
const Kernels& best_kernels();

}  // namespace lockstep::cpu
