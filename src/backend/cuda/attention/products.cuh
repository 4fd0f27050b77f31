#pragma once

#include "backend/cuda/attention/panels.cuh"
#include "backend/cuda/hopper.cuh"

// The two matrix products of attention, for a warpgroup whose warps hold 16 query rows each. On
// Hopper they only start the work, and `sums` is off limits until finish_products(); elsewhere
// they do it at once. Both instructions lay their operands out alike.
namespace lockstep::cuda {

#if LOCKSTEP_HOPPER
// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-branch-clone): they cannot see into assembly.
#define LOCKSTEP_BLOCK(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define LOCKSTEP_4_BLOCKS(i) \
  LOCKSTEP_BLOCK(i), LOCKSTEP_BLOCK(i + 1), LOCKSTEP_BLOCK(i + 2), LOCKSTEP_BLOCK(i + 3)
#define LOCKSTEP_BLOCKS(i) LOCKSTEP_4_BLOCKS(i), LOCKSTEP_4_BLOCKS(i + 4)
#define LOCKSTEP_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define LOCKSTEP_FIRST_32 \
  LOCKSTEP_FIRST_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LOCKSTEP_FIRST_48 \
  LOCKSTEP_FIRST_32       \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define LOCKSTEP_FIRST_64 \
  LOCKSTEP_FIRST_48       \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LOCKSTEP_FIRST_128                                                                     \
  LOCKSTEP_FIRST_64                                                                            \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, "    \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, " \
  "%99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, "  \
  "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// The type of the operands is part of an instruction's name.
#define LOCKSTEP_WGMMA(before, cols, ...)                                                         \
  if constexpr (std::is_same_v<Operand, f16>) {                                                   \
    asm volatile(before "wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32.f16.f16" __VA_ARGS__); \
  } else {                                                                                        \
    asm volatile(before "wgmma.mma_async.sync.aligned.m64n" #cols                                 \
                        "k16.f32.bf16.bf16" __VA_ARGS__);                                         \
  }

// sums = a * b + (add ? sums : 0). The rows of b's tile run along n if kAlongN, else along k.
template <bool kAlongN, class Operand = bf16, int kBlocks>
__device__ void wgmma_from_registers(float (&sums)[kBlocks][4], const uint32_t (&a)[4], uint64_t b,
                                     bool add) {
#define LOCKSTEP_INPUTS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}), "n"(int{kAlongN})
  if constexpr (kBlocks == 4) {
    LOCKSTEP_WGMMA(
        "{ .reg .pred p; setp.ne.b32 p, %21, 0;", 32,
        " {" LOCKSTEP_FIRST_16
        "}, {%16, %17, %18, %19}, %20, p, 1, 1, %22; }" : LOCKSTEP_4_BLOCKS(0) : LOCKSTEP_INPUTS)
  } else if constexpr (kBlocks == 8) {
    LOCKSTEP_WGMMA(
        "{ .reg .pred p; setp.ne.b32 p, %37, 0;", 64,
        " {" LOCKSTEP_FIRST_32
        "}, {%32, %33, %34, %35}, %36, p, 1, 1, %38; }" : LOCKSTEP_BLOCKS(0) : LOCKSTEP_INPUTS)
  } else {
    static_assert(kBlocks == 16);
    LOCKSTEP_WGMMA("{ .reg .pred p; setp.ne.b32 p, %69, 0;", 128,
                   " {" LOCKSTEP_FIRST_64
                   "}, {%64, %65, %66, %67}, %68, p, 1, 1, %70; }" : LOCKSTEP_BLOCKS(0),
                   LOCKSTEP_BLOCKS(8) : LOCKSTEP_INPUTS)
  }
#undef LOCKSTEP_INPUTS
}

// sums = a * b + (add ? sums : 0), over 32 columns of E4M3. The rows of b's tile run along k.
__device__ inline void wgmma_fp8_from_registers(float (&sums)[8][4], const uint32_t (&a)[4],
                                                uint64_t b, bool add) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %37, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" LOCKSTEP_FIRST_32
      "}, {%32, %33, %34, %35}, %36, p, 1, 1; }"
      : LOCKSTEP_BLOCKS(0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}));
}

// sums += a * b. The rows of b's tile run along k.
template <class Operand>
__device__ void wgmma_from_shared(float (&sums)[8][4], uint64_t a, uint64_t b) {
  LOCKSTEP_WGMMA("", 64,
                 " {" LOCKSTEP_FIRST_32 "}, %32, %33, 1, 1, 1, 0, 0;" : LOCKSTEP_BLOCKS(0) : "l"(a),
                 "l"(b))
}

// sums += a * b. The rows of b's tile run along n.
template <class Operand>
__device__ void wgmma_from_shared(float (&sums)[32][4], uint64_t a, uint64_t b) {
  LOCKSTEP_WGMMA("", 256,
                 " {" LOCKSTEP_FIRST_128 "}, %128, %129, 1, 1, 1, 0, 1;" : LOCKSTEP_BLOCKS(0),
                 LOCKSTEP_BLOCKS(8), LOCKSTEP_BLOCKS(16), LOCKSTEP_BLOCKS(24) : "l"(a), "l"(b))
}
// NOLINTEND(bugprone-macro-parentheses,bugprone-branch-clone)
#undef LOCKSTEP_WGMMA
#undef LOCKSTEP_FIRST_128
#undef LOCKSTEP_FIRST_64
#undef LOCKSTEP_FIRST_48
#undef LOCKSTEP_FIRST_32
#undef LOCKSTEP_FIRST_16
#undef LOCKSTEP_BLOCKS
#undef LOCKSTEP_4_BLOCKS
#undef LOCKSTEP_BLOCK

// For the 16 columns of `step`.
template <int kKeys>
__device__ uint64_t keys_descriptor(Panels<kKeys> keys, int step) {
  return tile_descriptor(keys.base) + (keys.bytes(16 * step) + step % 4 * 32) / 16;
}

// For the 16 rows of `step`. With rows along n, the leading offset is the distance between panels.
template <int kKeys>
__device__ uint64_t values_descriptor(Panels<kKeys> values, int step) {
  constexpr uint64_t kLeadingOffset = uint64_t{0x3fff} << 16;
  const uint64_t first =
      (tile_descriptor(values.base) & ~kLeadingOffset) | uint64_t{values.kPanelBytes / 16} << 16;
  return first + step * values.kRowBytes;
}

template <int kBlocks>
__device__ void pin_sums(float (&sums)[kBlocks][4]) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) pin_registers(sums[block]);
}

// Left operands of 64 rows that wait in shared memory, 16 columns to a step. Each half of a step is
// a column of 16-byte rows, which wgmma reads without a swizzle.
template <int kSteps>
struct SharedOperands {
  uint4 rows[kSteps][2][64];

  // Each warp of a warpgroup stores its own rows.
  __device__ void store(int step, const uint32_t (&a)[4]) {
    const int thread = threadIdx.x % kWarpgroupSize;
    const uint4* row = &rows[step][thread / 16 % 2][thread / kWarpSize * 16 + thread % 16];
    store_matrices(shared_address(row), a);
  }

  __device__ uint64_t descriptor(int step) const {
    constexpr uint64_t kStrides = uint64_t{8} << 32 | uint64_t{64} << 16;  // Down, then across.
    return (kStrides | (shared_address(rows) & 0x3ffff) >> 4) + step * 128;
  }
};

// sums += queries * keys^T from the keys' step `first` on, right after another product into `sums`.
// The keys' steps from `first_bf16` on are bfloat16, whatever the Operand.
template <class Operand, int kSteps, int kRoom>
__device__ void add_transposed_product(float (&sums)[8][4], const SharedOperands<kRoom>& queries,
                                       Panels<64> keys, int first, int first_bf16) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint64_t right = keys_descriptor(keys, first + step);
    if (first + step < first_bf16) {
      wgmma_from_shared<Operand>(sums, queries.descriptor(step), right);
    } else {
      wgmma_from_shared<bf16>(sums, queries.descriptor(step), right);
    }
  }
  wgmma_commit();
}

// sums += weights * values, over 256 columns, with the weights in shared memory too.
template <class Operand>
__device__ void add_product(float (&sums)[32][4], const SharedOperands<4>& weights,
                            Panels<64> values) {
  pin_sums(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    wgmma_from_shared<Operand>(sums, weights.descriptor(step), values_descriptor(values, step));
  }
  wgmma_commit();
}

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
  pin_sums(sums);
#endif
}

// sums = queries * keys^T + (add ? sums : 0)
template <class Operand = bf16, int kKeys, int kSteps>
__device__ void start_transposed_product(float (&sums)[kKeys / 8][4],
                                         const uint32_t (&queries)[kSteps][4], Panels<kKeys> keys,
                                         bool add = false) {
#if LOCKSTEP_HOPPER
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    wgmma_from_registers<false, Operand>(sums, queries[step], keys_descriptor(keys, step),
                                         add || step > 0);
  }
  wgmma_commit();
#else
  static_assert(std::is_same_v<Operand, bf16>);
#pragma unroll
  for (int i = 0; i < kKeys / 2; ++i) sums[i / 4][i % 4] = add ? sums[i / 4][i % 4] : 0;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      keys.multiply_transposed(sums[key / 8], sums[key / 8 + 1], queries[step], key, 16 * step);
    }
  }
#endif
}

// sums = left * right^T, over 128 columns of E4M3. Both were moved as if each two columns were one
// of bfloat16, so `left` is four steps and `right` one panel.
__device__ inline void start_fp8_product(float (&sums)[8][4], const uint32_t (*left)[4],
                                         Panels<64> right) {
#if LOCKSTEP_HOPPER
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    wgmma_fp8_from_registers(sums, left[step], keys_descriptor(right, step), step > 0);
  }
  wgmma_commit();
#else
  // Widening puts the columns of both sides into the same new order.
  const auto multiply = [](float (&to)[4], const uint32_t* a, uint32_t b) {
    const uint32_t wide[] = {widen_fp8<0>(a[0]), widen_fp8<0>(a[1]), widen_fp8<1>(a[0]),
                             widen_fp8<1>(a[1])};
    mma_16x8x16(to, wide, widen_fp8<0>(b), widen_fp8<1>(b));
  };
#pragma unroll
  for (int i = 0; i < 32; ++i) sums[i / 4][i % 4] = 0;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
#pragma unroll
    for (int block = 0; block < 8; block += 2) {
      uint32_t b[4];
      right.load(b, 8 * block, 16 * step);
#pragma unroll
      for (int i = 0; i < 4; ++i) multiply(sums[block + i % 2], left[step] + i / 2 * 2, b[i]);
    }
  }
#endif
}

// sums += weights * values
template <int kKeys, int kBlocks>
__device__ void start_product(float (&sums)[kBlocks][4], const uint32_t (&weights)[kKeys / 16][4],
                              Panels<kKeys> values) {
#if LOCKSTEP_HOPPER
  pin_sums(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
    wgmma_from_registers<true>(sums, weights[step], values_descriptor(values, step), true);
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
