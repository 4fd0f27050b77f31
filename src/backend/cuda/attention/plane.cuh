#pragma once

#include "backend/cuda/attention/fp8.cuh"
#include "backend/cuda/launch.cuh"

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
      const auto pack = [&](int i) {
        return __nv_fp8x4_e4m3(float4{values[i], values[i + 1], values[i + 2], values[i + 3]}).__x;
      };
      *reinterpret_cast<uint2*>(at<fp8>(row, col)) = {pack(0), pack(4)};
    } else {
      *reinterpret_cast<uint4*>(at<bf16>(row, col)) = pack_bf16(values);
    }
  }
};

}  // namespace lockstep::cuda
