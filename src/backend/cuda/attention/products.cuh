#pragma once

#include "backend/cuda/attention/panels.cuh"
#include "backend/cuda/hopper.cuh"

// The two matrix products of attention, for a warpgroup whose warps hold 16 query rows each. On
// Hopper they only start the work, and `sums` is off limits until finish_products(); elsewhere
// they do it at once. Both instructions lay their operands out alike.
namespace lockstep::cuda {

#if LOCKSTEP_HOPPER

#define LOCKSTEP_BLOCK(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define LOCKSTEP_BLOCKS(i)                                                                \
  LOCKSTEP_BLOCK(i), LOCKSTEP_BLOCK(i + 1), LOCKSTEP_BLOCK(i + 2), LOCKSTEP_BLOCK(i + 3), \
      LOCKSTEP_BLOCK(i + 4), LOCKSTEP_BLOCK(i + 5), LOCKSTEP_BLOCK(i + 6), LOCKSTEP_BLOCK(i + 7)
#define LOCKSTEP_FIRST_32                                                                      \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

// sums = a * b + (add ? sums : 0). The rows of b's tile run along n if kAlongN, else along k.
template <bool kAlongN>
__device__ void wgmma_from_registers(float (&sums)[8][4], const uint32_t (&a)[4], uint64_t b,
                                     bool add) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %37, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" LOCKSTEP_FIRST_32
      "}, {%32, %33, %34, %35}, %36, p, 1, 1, %38; }"
      : LOCKSTEP_BLOCKS(0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}), "n"(int{kAlongN}));
}

template <bool kAlongN>
__device__ void wgmma_from_registers(float (&sums)[16][4], const uint32_t (&a)[4], uint64_t b,
                                     bool add) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %69, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" LOCKSTEP_FIRST_32
      ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, "
      "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
      "{%64, %65, %66, %67}, %68, p, 1, 1, %70; }"
      : LOCKSTEP_BLOCKS(0), LOCKSTEP_BLOCKS(8)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}), "n"(int{kAlongN}));
}

#undef LOCKSTEP_FIRST_32
#undef LOCKSTEP_BLOCKS
#undef LOCKSTEP_BLOCK

#endif

// Waits for this thread's copies, and then makes every thread's visible to the products.
__device__ inline void publish_tiles() {
  wait_for_copies<0>();
#if LOCKSTEP_HOPPER
  fence_async_proxy();
#endif
  __syncthreads();
}

// Waits until at most kPending products are unfinished; the one into `sums` is not among them.
template <int kPending, int kBlocks>
__device__ void finish_products([[maybe_unused]] float (&sums)[kBlocks][4]) {
#if LOCKSTEP_HOPPER
  wgmma_wait<kPending>();
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) pin_registers(sums[block]);
#endif
}

// sums = queries * keys^T
template <int kKeys, int kSteps>
__device__ void start_transposed_product(float (&sums)[kKeys / 8][4],
                                         const uint32_t (&queries)[kSteps][4], Panels<kKeys> keys) {
#if LOCKSTEP_HOPPER
  const uint64_t descriptor = tile_descriptor(keys.base);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int offset = keys.bytes(16 * step) + step % 4 * 32;
    wgmma_from_registers<false>(sums, queries[step], descriptor + offset / 16, step > 0);
  }
  wgmma_commit();
#else
#pragma unroll
  for (auto& block : sums) block[0] = block[1] = block[2] = block[3] = 0;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      keys.multiply_transposed(sums[key / 8], sums[key / 8 + 1], queries[step], key, 16 * step);
    }
  }
#endif
}

// sums += weights * values
template <int kKeys, int kBlocks>
__device__ void start_product(float (&sums)[kBlocks][4], const uint32_t (&weights)[kKeys / 16][4],
                              Panels<kKeys> values) {
#if LOCKSTEP_HOPPER
  // With rows along n, the descriptor's leading offset is the distance between panels.
  constexpr uint64_t kLeadingOffset = uint64_t{0x3fff} << 16;
  const uint64_t descriptor =
      (tile_descriptor(values.base) & ~kLeadingOffset) | uint64_t{values.kPanelBytes / 16} << 16;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) pin_registers(sums[block]);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
    wgmma_from_registers<true>(sums, weights[step], descriptor + step * values.kRowBytes, true);
  }
  wgmma_commit();
#else
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
    for (int block = 0; block < kBlocks; block += 2) {
      values.multiply(sums[block], sums[block + 1], weights[step], 16 * step, 8 * block);
    }
  }
#endif
}

}  // namespace lockstep::cuda
