#pragma once

#include "backend/cuda/tensor_map.h"
#include "backend/cuda/warp.cuh"

// Hopper's barriers, copy engine and warpgroup matrix instructions. Use them only under
// LOCKSTEP_HOPPER, which holds while device code is compiled for sm_90a. Later GPUs have the
// barriers and the copy engine too, and Ampere a Barrier that expects no bytes.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define LOCKSTEP_HOPPER 1
#else
#define LOCKSTEP_HOPPER 0
#endif

namespace lockstep::cuda {

inline constexpr int kWarpgroupSize = 128;
inline constexpr int kMostSharedBytes = 227 << 10;  // Of a block, from Hopper on.
inline constexpr int kTileRowBytes = kTileCols * sizeof(bf16);
// A tile in shared memory starts on a multiple of this. The 16-byte chunk c of its row r lies at
// chunk c ^ (r % 8).
inline constexpr int kTileAlignment = 1024;

// Lives in shared memory. A phase ends when all arrivals, and all expected bytes, are in.
class Barrier {
 public:
  // Follow with fence_async_proxy() and a block-wide barrier.
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives once this thread's copy_async() calls so far have finished.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // Keeps the phase from ending until those copies have finished, but is no arrival.
  __device__ void await_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase of this parity; on a new barrier, parity 1 passes at once. A
  // wait of some seconds faults the kernel, so call enter_op() first: that one may take any time.
  __device__ void wait(int parity) {
    constexpr int64_t kMostCycles = int64_t{1} << 34;
    if (try_wait(parity)) return;
    const int64_t start = clock64();
    while (!try_wait(parity)) {
      // A store to null, because with __trap() ptxas ignores grow_registers() and spills.
      if (clock64() - start > kMostCycles) asm volatile("st.global.u32 [%0], 0;" ::"l"(0ULL));
    }
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  __device__ bool try_wait(int parity) {
    uint32_t done;
    asm volatile(
#if __CUDA_ARCH__ >= 900
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
#else
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
#endif
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done != 0;
  }

  uint64_t state_;
};

// Makes this thread's writes to shared memory visible to the copy engine and to wgmma.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The whole block calls it, on any GPU.
template <int kCount>
__device__ void open_barriers(Barrier (&barriers)[kCount], int arrivals) {
  if (threadIdx.x < kCount) {
    barriers[threadIdx.x].init(arrivals);
#if __CUDA_ARCH__ >= 900
    fence_async_proxy();
#endif
  }
  __syncthreads();
}

// One thread starts copying the tile at (row, col), whose bytes then count towards `barrier`.
// `map` is a __grid_constant__ parameter.
__device__ inline void copy_tile(uint32_t destination, const CUtensorMap& map, int row, int col,
                                 Barrier& barrier, L2Hint reuse = L2Hint::kNormal) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
      "l"(&map), "r"(col), "r"(row), "r"(barrier.address()), "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

// Stores four 8 x 8 matrices. Lane 8i + r gives the shared address of row r of matrix i.
__device__ inline void store_matrices(uint32_t row_address, const uint32_t (&fragments)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3])
      : "memory");
}

// Describes to wgmma a swizzled tile whose rows run along k. Add 32 bytes for each 16 columns.
__device__ inline uint64_t tile_descriptor(uint32_t address) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRowStride = uint64_t{kTileAlignment >> 4} << 32;
  return kSwizzle128 | kEightRowStride | (uint64_t{1} << 16) | ((address & 0x3ffff) >> 4);
}

// Comes before the first wgmma, and after any other use of its registers.
__device__ inline void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving uses of `sums` across a wgmma_wait.
template <int kCount>
__device__ inline void pin_registers(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// The warpgroups of a block trade registers: some shrink their share so that others can grow.
template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A barrier for `threads` of the block. Id 0 belongs to __syncthreads().
__device__ inline void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace lockstep::cuda
