#pragma once

#include "backend/cuda/hopper.cuh"

// What the matrix products need of Hopper, beyond hopper.cuh.
namespace lockstep::cuda {

// True in one lane. Under this condition, unlike others, a copy's operands need no loop over lanes.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// Whether Barrier::wait() would return at once; if so, this has the same effect.
__device__ inline bool has_passed(Barrier& barrier, int parity) {
  uint32_t done;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
      "selp.u32 %0, 1, 0, p; }"
      : "=r"(done)
      : "r"(barrier.address()), "r"(parity)
      : "memory");
  return done != 0;
}

// Arrives at the same barrier in one of the cluster's blocks.
__device__ inline void arrive_in_block(Barrier& barrier, int block) {
  asm volatile(
      "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier.address()),
      "r"(block)
      : "memory");
}

// As copy_tile(), but to the same place and barrier in both blocks of a cluster.
__device__ inline void copy_tile_to_pair(uint32_t destination, const CUtensorMap& map, int row,
                                         int col, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
      "l"(&map), "r"(col), "r"(row), "r"(barrier.address()), "h"(uint16_t{0b11})
      : "memory");
}

// One thread starts copying a multiple of 16 aligned bytes, which then count towards `barrier`.
__device__ inline void copy_bytes(uint32_t destination, const void* source, int bytes,
                                  Barrier& barrier, L2Hint reuse = L2Hint::kNormal) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier.address()), "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// One thread starts copying a tile from shared memory to (row, col).
__device__ inline void store_tile(uint32_t source, const CUtensorMap& map, int row, int col) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(col), "r"(row), "r"(source)
      : "memory");
}

// Waits until at most kPending of this thread's tiles have still to be read.
template <int kPending>
__device__ inline void wait_for_tile_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

inline constexpr int kMaxWgmmaCols = 192;
using WgmmaSums = float[kMaxWgmmaCols / 2];

// sums[64, kCols] += a[64, 16] * b[kCols, 16]^T for two tile descriptors. Every width shares one
// array, in which each four sums are a warp's 16 rows by 8 columns, laid out as in mma_16x8x16.
template <int kCols>
__device__ void wgmma(WgmmaSums& sums, uint64_t a, uint64_t b);

#define LOCKSTEP_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define LOCKSTEP_SUMS_32 LOCKSTEP_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LOCKSTEP_SUMS_48 LOCKSTEP_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define LOCKSTEP_SUMS_64 LOCKSTEP_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define LOCKSTEP_SUMS_80 LOCKSTEP_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define LOCKSTEP_SUMS_96 LOCKSTEP_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define LOCKSTEP_SUMS_112 LOCKSTEP_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define LOCKSTEP_SUMS_128 LOCKSTEP_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define LOCKSTEP_SUMS_144 LOCKSTEP_SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define LOCKSTEP_SUMS_160 LOCKSTEP_SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define LOCKSTEP_SUMS_176 LOCKSTEP_SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define LOCKSTEP_SUMS_192 LOCKSTEP_SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"

#define LOCKSTEP_BIND_4(i) \
  "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define LOCKSTEP_BIND_16(i) \
  LOCKSTEP_BIND_4(i), LOCKSTEP_BIND_4((i) + 4), LOCKSTEP_BIND_4((i) + 8), LOCKSTEP_BIND_4((i) + 12)

#define LOCKSTEP_DEFINE_WGMMA(cols)                                                       \
  template <>                                                                             \
  __device__ inline void wgmma<cols>(WgmmaSums & sums, uint64_t a, uint64_t b) {          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #cols                                \
                 "k16.f32.bf16.bf16 {" LOCKSTEP_SUMS_##cols "}, %96, %97, 1, 1, 1, 0, 0;" \
                 : LOCKSTEP_BIND_16(0), LOCKSTEP_BIND_16(16), LOCKSTEP_BIND_16(32),       \
                   LOCKSTEP_BIND_16(48), LOCKSTEP_BIND_16(64), LOCKSTEP_BIND_16(80)       \
                 : "l"(a), "l"(b));                                                       \
  }

LOCKSTEP_DEFINE_WGMMA(16)
LOCKSTEP_DEFINE_WGMMA(32)
LOCKSTEP_DEFINE_WGMMA(48)
LOCKSTEP_DEFINE_WGMMA(64)
LOCKSTEP_DEFINE_WGMMA(80)
LOCKSTEP_DEFINE_WGMMA(96)
LOCKSTEP_DEFINE_WGMMA(112)
LOCKSTEP_DEFINE_WGMMA(128)
LOCKSTEP_DEFINE_WGMMA(144)
LOCKSTEP_DEFINE_WGMMA(160)
LOCKSTEP_DEFINE_WGMMA(176)
LOCKSTEP_DEFINE_WGMMA(192)

// sums[64, cols] = a[64, 32] * b[cols, 32]^T in E4M3, plus `sums` if kAdd. `a` and `b` are the
// low halves of tile descriptors: addresses within the block's shared memory, over 16.
#define LOCKSTEP_DEFINE_WGMMA_FP8(cols, first, second, add, ...)                        \
  template <int kAdd>                                                                   \
  __device__ inline void wgmma_fp8(float (&sums)[(cols) / 2], uint32_t a, uint32_t b) { \
    asm volatile("{ .reg .b64 a, b; mov.b64 a, {" first                                 \
                 ", 0x40000040};"                                                       \
                 "mov.b64 b, {" second                                                  \
                 ", 0x40000040};"                                                       \
                 "wgmma.mma_async.sync.aligned.m64n" #cols                              \
                 "k32.f32.e4m3.e4m3 {" LOCKSTEP_SUMS_##cols "}, a, b, " add ", 1, 1; }" \
                 : __VA_ARGS__                                                          \
                 : "r"(a), "r"(b), "n"(kAdd));                                          \
  }

LOCKSTEP_DEFINE_WGMMA_FP8(16, "%8", "%9", "%10", LOCKSTEP_BIND_4(0), LOCKSTEP_BIND_4(4))
LOCKSTEP_DEFINE_WGMMA_FP8(32, "%16", "%17", "%18", LOCKSTEP_BIND_16(0))
LOCKSTEP_DEFINE_WGMMA_FP8(64, "%32", "%33", "%34", LOCKSTEP_BIND_16(0), LOCKSTEP_BIND_16(16))
LOCKSTEP_DEFINE_WGMMA_FP8(128, "%64", "%65", "%66", LOCKSTEP_BIND_16(0), LOCKSTEP_BIND_16(16),
                          LOCKSTEP_BIND_16(32), LOCKSTEP_BIND_16(48))

}  // namespace lockstep::cuda
