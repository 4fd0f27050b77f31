#pragma once

#include "backend/cuda/hopper.cuh"

namespace lockstep::cuda {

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

#define LOCKSTEP_BIND_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define LOCKSTEP_BIND_16(i) \
  LOCKSTEP_BIND_4(i), LOCKSTEP_BIND_4(i + 4), LOCKSTEP_BIND_4(i + 8), LOCKSTEP_BIND_4(i + 12)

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

}  // namespace lockstep::cuda
