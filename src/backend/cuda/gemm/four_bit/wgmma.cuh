#pragma once

#include "backend/cuda/gemm/wgmma.cuh"

// sums[64, cols] += a * b[cols, k]^T over 32 bytes of k, in bfloat16 or E4M3. `a` is in registers,
// and `b` is the low half of a tile descriptor. Each four sums are laid out as in mma_16x8x16.
namespace lockstep::cuda::four_bit {

// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-branch-clone): they cannot see into assembly.
#define LOCKSTEP_SUMS_8 "%0, %1, %2, %3"
#define LOCKSTEP_SUMS_24 LOCKSTEP_SUMS_16 ", %8, %9, %10, %11"
#define LOCKSTEP_SUMS_40 LOCKSTEP_SUMS_32 ", %16, %17, %18, %19"

#define LOCKSTEP_WGMMA(cols, types, a0, a1, a2, a3, input, layout, ...)                  \
  asm volatile("{ .reg .b64 b; mov.b64 b, {%" #input                                     \
               ", 0x40000040};"                                                          \
               "wgmma.mma_async.sync.aligned.m64n" #cols types " {" LOCKSTEP_SUMS_##cols \
               "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, b, 1, 1, 1" layout "; }"    \
               : __VA_ARGS__                                                             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b))

// The five numbers are those of the operands after the sums.
#define LOCKSTEP_DEFINE(cols, a0, a1, a2, a3, input, ...)                                      \
  template <bool kFp8>                                                                         \
  __device__ void start_wgmma(float (&sums)[(cols) / 2], const uint32_t (&a)[4], uint32_t b) { \
    if constexpr (kFp8) {                                                                      \
      LOCKSTEP_WGMMA(cols, "k32.f32.e4m3.e4m3", a0, a1, a2, a3, input, "", __VA_ARGS__);       \
    } else {                                                                                   \
      LOCKSTEP_WGMMA(cols, "k16.f32.bf16.bf16", a0, a1, a2, a3, input, ", 0", __VA_ARGS__);    \
    }                                                                                          \
  }

#define LOCKSTEP_BIND_32 LOCKSTEP_BIND_16(0), LOCKSTEP_BIND_16(16)
LOCKSTEP_DEFINE(8, 4, 5, 6, 7, 8, LOCKSTEP_BIND_4(0))
LOCKSTEP_DEFINE(16, 8, 9, 10, 11, 12, LOCKSTEP_BIND_4(0), LOCKSTEP_BIND_4(4))
LOCKSTEP_DEFINE(24, 12, 13, 14, 15, 16, LOCKSTEP_BIND_4(0), LOCKSTEP_BIND_4(4), LOCKSTEP_BIND_4(8))
LOCKSTEP_DEFINE(32, 16, 17, 18, 19, 20, LOCKSTEP_BIND_16(0))
LOCKSTEP_DEFINE(40, 20, 21, 22, 23, 24, LOCKSTEP_BIND_16(0), LOCKSTEP_BIND_4(16))
LOCKSTEP_DEFINE(48, 24, 25, 26, 27, 28, LOCKSTEP_BIND_16(0), LOCKSTEP_BIND_4(16),
                LOCKSTEP_BIND_4(20))
LOCKSTEP_DEFINE(64, 32, 33, 34, 35, 36, LOCKSTEP_BIND_32)
LOCKSTEP_DEFINE(96, 48, 49, 50, 51, 52, LOCKSTEP_BIND_32, LOCKSTEP_BIND_16(32))
LOCKSTEP_DEFINE(128, 64, 65, 66, 67, 68, LOCKSTEP_BIND_32, LOCKSTEP_BIND_16(32),
                LOCKSTEP_BIND_16(48))
// NOLINTEND(bugprone-macro-parentheses,bugprone-branch-clone)

#undef LOCKSTEP_BIND_32
#undef LOCKSTEP_DEFINE
#undef LOCKSTEP_WGMMA

}  // namespace lockstep::cuda::four_bit
