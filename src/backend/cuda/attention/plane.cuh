#pragma once

#include "backend/cuda/attention/fp8.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/rounding.cuh"

namespace lockstep::cuda {

// A Storage::kPlane buffer, in bfloat16 or FP8. Kernels that read one are compiled for each type.
struct Plane {
  void* data = nullptr;
  float* scales = nullptr;  // Only in FP8.
  int cols = 0;
  int scale_cols = 0;

  static Plane of(const Context& context, BufferId buffer) {
    const BufferId scales = context.program[buffer].scales;
    return {context.data<void>(buffer), context.data<float>(scales), context.cols(buffer),
            scales.valid() ? context.cols(scales) : 0};
  }

  // Always in bfloat16. Unless the latents are FP8, the keys are the last columns of their rows.
  static Plane of_rotated_keys(const Context& context, const op::MlaAttention& op) {
    if (op.rope_cache.valid()) return of(context, op.rope_cache);
    return {context.data<bf16>(op.cache) + op.latent_dim, nullptr, context.cols(op.cache)};
  }

  constexpr bool is_fp8() const { return scales != nullptr; }

  template <class Value>
  __device__ Value* at(int64_t row, int col = 0) const {
    return static_cast<Value*>(data) + row * cols + col;
  }

  __device__ float* scale_at(int64_t row, int block = 0) const {
    return scales + row * scale_cols + block;
  }

  // Stores two runs of eight values, which begin at `columns`. The runs of kLanes neighbouring
  // lanes make up one block of scales, and all of those lanes call it.
  template <int kLanes>
  __device__ void store(int64_t row, const int (&columns)[2], const float (&values)[2][8]) const {
    if (!is_fp8()) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        *reinterpret_cast<uint4*>(at<bf16>(row, columns[i])) = pack_bf16(values[i]);
      }
      return;
    }
    uint2 codes[2];
    const float scale =
        round_group<kLanes>(values, codes, ScaleFormat::kPowerOfTwo, neighbouring_lanes<kLanes>());
#pragma unroll
    for (int i = 0; i < 2; ++i) *reinterpret_cast<uint2*>(at<fp8>(row, columns[i])) = codes[i];
    if (threadIdx.x % kLanes == 0) *scale_at(row, columns[0] / (16 * kLanes)) = scale;
  }
};

}  // namespace lockstep::cuda
