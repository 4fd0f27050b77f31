#include "comm/nccl/ordered_sum.h"

#include "backend/cuda/context.h"
#include "backend/cuda/warp.cuh"
#include "base/range.h"

// A thread adds up 16 bytes of every term. It is bound by memory.
namespace lockstep::comm {
namespace {

__global__ void add_terms(const uint4* terms, int members, int64_t words, uint4* out) {
  const int64_t word = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (word >= words) return;
  float sum[8];
  cuda::unpack_bf16(terms[word], sum);
#pragma unroll 4
  for (int member = 1; member < members; ++member) {
    float term[8];
    cuda::unpack_bf16(terms[member * words + word], term);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += term[i];
  }
  out[word] = cuda::pack_bf16(sum);
}

}  // namespace

void add_in_order(const void* terms, int members, int64_t count, void* out, void* stream) {
  constexpr int kThreads = 256;
  if (count == 0) return;
  add_terms<<<ceil_div(count / 8, kThreads), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      static_cast<const uint4*>(terms), members, count / 8, static_cast<uint4*>(out));
  cuda::check(cudaGetLastError(), "cannot launch a sum");
}

}  // namespace lockstep::comm
