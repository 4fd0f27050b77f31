#pragma once

// The blocks of a cluster run together and reach each other's shared memory. Before Hopper, and
// unless its LaunchDims says otherwise, a block is a cluster by itself.
namespace lockstep::cuda {

// A barrier for all threads of all its blocks. Nobody may touch a block's memory before the first
// one, when the block may not have started, or after the last, when it may have ended.
__device__ inline void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

// That barrier in two halves, which order no stores but those that set up Barriers. From Hopper on.
// Warps that have ended pass it. But under compute-sanitizer an arrival waits for the other warps,
// so none of them may need the arriving one's later work.
__device__ inline void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ inline void wait_for_cluster() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// The same shared variable in one of the cluster's blocks.
template <class T>
__device__ T& in_block(T& own, [[maybe_unused]] int block) {
#if __CUDA_ARCH__ >= 900
  return *static_cast<T*>(__cluster_map_shared_rank(&own, block));
#else
  return own;
#endif
}

}  // namespace lockstep::cuda
