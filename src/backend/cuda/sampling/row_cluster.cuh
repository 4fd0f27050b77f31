#pragma once

#include "backend/cuda/cluster.cuh"
#include "backend/cuda/warp.cuh"

namespace lockstep::cuda {

// The blocks that work on one row: a cluster where the device has them, and otherwise one block.
// Every thread of the cluster makes the same calls, and gets the same results, in every run.
class RowCluster {
 public:
  static constexpr int kClusterBlocks = 8;
#if __CUDA_ARCH__ >= 900
  static constexpr int kBlocks = kClusterBlocks;
#else
  static constexpr int kBlocks = 1;
#endif
  static constexpr int kThreads = 512;  // Of each block.
  static constexpr int kWarps = kBlocks * kThreads / kWarpSize;

  // Reductions take turns with two of these, so that each needs only one barrier.
  using Mailboxes = uint64_t[2][kWarps];

  // Waits for the cluster: nobody may write to a block that has not started.
  __device__ explicit RowCluster(Mailboxes& mailboxes) : mailboxes_(mailboxes) { sync_cluster(); }

  static __device__ int block() { return blockIdx.x % kBlocks; }
  static __device__ bool leads() { return block() == 0 && threadIdx.x == 0; }

  __device__ uint64_t max(uint64_t value) {
    return reduce(value, [](uint64_t a, uint64_t b) { return a > b ? a : b; });
  }

  __device__ float2 sum(float2 value) {
    return unpack(reduce(pack(value), [](uint64_t a, uint64_t b) {
      return pack({unpack(a).x + unpack(b).x, unpack(a).y + unpack(b).y});
    }));
  }

 private:
  static __device__ uint64_t pack(float2 pair) {
    return uint64_t{__float_as_uint(pair.y)} << 32 | __float_as_uint(pair.x);
  }
  static __device__ float2 unpack(uint64_t bits) {
    return {__uint_as_float(bits), __uint_as_float(bits >> 32)};
  }

  // `combine` is commutative, and all bits zero is its identity.
  template <class Combine>
  __device__ uint64_t reduce(uint64_t value, Combine combine) {
    const auto across_warp = [&] {
#pragma unroll
      for (int step = kWarpSize / 2; step > 0; step /= 2) {
        value = combine(value, __shfl_xor_sync(kWholeWarp, value, step));
      }
    };
    auto& mailbox = mailboxes_[turn_ ^= 1];
    across_warp();
    if (lane() < kBlocks) {
      in_block(mailbox[(block() * kThreads + threadIdx.x) / kWarpSize], lane()) = value;
    }
    sync_cluster();
    value = 0;
    for (int warp = lane(); warp < kWarps; warp += kWarpSize) value = combine(value, mailbox[warp]);
    across_warp();
    return value;
  }

  Mailboxes& mailboxes_;
  int turn_ = 0;
};

}  // namespace lockstep::cuda
