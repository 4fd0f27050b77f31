#pragma once

#include <algorithm>

#include "backend/cuda/context.h"
#include "backend/cuda/shared_memory.h"
#include "backend/cuda/warp.cuh"

namespace lockstep::cuda {

// Lets the next kernel take what room is left on the GPU, and fetch its weights, even before this
// one has entered its op. Worth calling first in a kernel that is short or has few blocks.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The same, unless it is to hold the next kernel.
__device__ inline void let_next_kernel_start(Stamp stamp) {
  if (stamp.overlap != Overlap::kHoldsNext) let_next_kernel_start();
}

__device__ inline void write_stamp(Stamp stamp, unsigned block = 0) {
  if ((threadIdx.x | threadIdx.y | (blockIdx.x ^ block) | blockIdx.y | blockIdx.z) == 0) {
    if (stamp.target != nullptr) *static_cast<volatile int32_t*>(stamp.target) = stamp.op;
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    atomicMin(stamp.began, now);
  }
}

// Every kernel is launched so that it may start while the one before it still runs, and must call
// this, on every thread, before it touches anything but weights and the DeviceBatch. It waits for
// all earlier kernels, lets the next one start, and stamps the op.
__device__ inline void enter_op(Stamp stamp) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  let_next_kernel_start();
  write_stamp(stamp);
}

// A kernel that takes Overlap::kBeside calls these two before and after its work, in place of
// enter_op(). It must read its input past L1.
__device__ inline void begin_work(Stamp stamp) {
  if (stamp.overlap != Overlap::kBeside) enter_op(stamp);
}

__device__ inline void end_work(Stamp stamp) {
  if (stamp.overlap == Overlap::kBeside && (blockIdx.x | blockIdx.y) == 0) enter_op(stamp);
}

struct LaunchDims {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  int cluster_blocks = 1;  // Along x. More than one takes Hopper or later.
};

// Blocks that start early go wherever there is room, and those that crowd on one multiprocessor end
// last. This has each take enough shared memory that only so many fit on one. From Hopper on.
inline void limit_crowding(LaunchDims& dims, int blocks) {
  constexpr int kMultiprocessorBytes = 228 << 10;
  dims.shared_bytes = std::max(dims.shared_bytes, kMultiprocessorBytes / (blocks + 1));
}

template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), const LaunchDims& geometry,
            const Arguments&... arguments) {
  check(reserve_shared_memory(reinterpret_cast<const void*>(kernel), geometry.shared_bytes),
        "cannot reserve a kernel's shared memory");
  cudaLaunchAttribute attributes[] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {static_cast<unsigned>(geometry.cluster_blocks), 1, 1};
  const unsigned used = context.generation < kHopper ? 0 : geometry.cluster_blocks == 1 ? 1 : 2;
  const cudaLaunchConfig_t config{.gridDim = geometry.grid,
                                  .blockDim = geometry.block,
                                  .dynamicSmemBytes = static_cast<size_t>(geometry.shared_bytes),
                                  .stream = context.stream,
                                  .attrs = attributes,
                                  .numAttrs = used};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "cannot launch a kernel");
}

}  // namespace lockstep::cuda
