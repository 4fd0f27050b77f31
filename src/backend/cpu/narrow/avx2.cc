#include <immintrin.h>

#include "backend/cpu/narrow/prelude.h"

// The products of tile.h for int8 and int4 with AVX2: 5 rows by two vectors of 8 outputs.
HWY_PUSH_ATTRIBUTES("avx2,fma")
#include "backend/cpu/narrow/tile.h"

namespace lockstep::cpu {
namespace {

struct Avx2 {
  using Floats [[gnu::vector_size(32)]] = float;
  using Ints [[gnu::vector_size(32)]] = int32_t;
  static constexpr int kLanes = 8;
  static constexpr int kTileRows = 5;

  static HWY_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static HWY_INLINE Ints broadcast(const void* word) {
    return reinterpret_cast<Ints>(_mm256_broadcast_ss(static_cast<const float*>(word)));
  }
};

// Both formats multiply and add in assembly. Given intrinsics, the compiler reorders a run of
// integer sums until they no longer fit in registers.

// AVX2 adds the products of each pair of bytes in 16 bits, and saturates. With weights of up to 255
// it cannot if no pair of inputs adds up to more than 128. Large inputs seldom come in pairs, so
// steps that ensure this are little coarser.
struct Int8 : narrow::UnsignedInt8<Avx2> {
  static Input round(const float* values) {
    float pairs[kBlockCols / 2];
    for (int i = 0; i < kBlockCols / 2; ++i) pairs[i] = values[2 * i] + values[2 * i + 1];
    return round_to(std::max(top_bits(values, kBlockCols), top_bits(pairs, kBlockCols / 2)),
                    values);
  }
  static HWY_INLINE Ints dot(Ints dots, Ints weights, Ints inputs) {
    Ints products;
    asm volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                 : "+x"(dots), "=&x"(products)
                 : "x"(weights), "x"(inputs), "x"(_mm256_set1_epi16(1)));
    return dots;
  }
};

// Half a block's products, at most 16 x 15 x 127, fit 16 bits. So they are widened only at its end.
struct Int4 : narrow::Int4<Avx2> {
  static HWY_INLINE Ints dot(Ints dots, Ints weights, Ints inputs) {
    Ints products;
    asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                 : "+x"(dots), "=&x"(products)
                 : "x"(weights), "x"(inputs));
    return dots;
  }
  static HWY_INLINE Floats finish(Ints dots, const int32_t* header, const Input& input,
                                  Floats sums) {
    const __m256i wide = _mm256_madd_epi16(reinterpret_cast<__m256i>(dots), _mm256_set1_epi16(1));
    return narrow::Int4<Avx2>::finish(reinterpret_cast<Ints>(wide), header, input, sums);
  }
};

}  // namespace

const NarrowKernel kAvx2Int8 = narrow::Loops<Int8>::kernel();
const NarrowKernel kAvx2Int4 = narrow::Loops<Int4>::kernel();

}  // namespace lockstep::cpu
HWY_POP_ATTRIBUTES
