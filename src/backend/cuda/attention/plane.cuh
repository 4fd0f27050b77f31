#pragma once

#include "backend/cuda/attention/fp8.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/rounding.cuh"

namespace lockstep::cuda {

// A Storage::kPlane buffer, in bfloat16 or FP8. Kernels that read one are compiled for each type.
struct Plane {
  void* data = nullptr;
  int cols = 0;
  bool is_fp8 = false;

  static Plane of(const Context& context, BufferId buffer) {
    return {context.data<void>(buffer), context.cols(buffer),
            context.program[buffer].dtype == DType::kF8E4M3};
  }

  template <class Value>
  __device__ Value* at(int64_t row, int col = 0) const {
    return static_cast<Value*>(data) + row * cols + col;
  }

  __device__ void store(int64_t row, int col, const float (&values)[8]) const {
    if (is_fp8) {
      *reinterpret_cast<uint2*>(at<fp8>(row, col)) = pack_fp8(values);
    } else {
      *reinterpret_cast<uint4*>(at<bf16>(row, col)) = pack_bf16(values);
    }
  }
};

}  // namespace lockstep::cuda
