#include <immintrin.h>

#include "backend/cpu/narrow/prelude.h"

// The products of tile.h for int8 and int4 with AVX-512 VNNI: 6 rows by two vectors of 16 outputs.
HWY_PUSH_ATTRIBUTES("avx512f,avx512vl,avx512dq,avx512bw,avx512vnni")
#include "backend/cpu/narrow/tile.h"

namespace lockstep::cpu {
namespace {

struct Vnni {
  using Floats [[gnu::vector_size(64)]] = float;
  using Ints [[gnu::vector_size(64)]] = int32_t;
  static constexpr int kLanes = 16;
  static constexpr int kTileRows = 6;

  static HWY_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static HWY_INLINE Ints broadcast(const void* word) {
    return Ints{} + narrow::load<int32_t>(word);
  }
  // It takes the weights as unsigned.
  static HWY_INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
    return reinterpret_cast<Ints>(_mm512_dpbusd_epi32(reinterpret_cast<__m512i>(sums),
                                                      reinterpret_cast<__m512i>(weights),
                                                      reinterpret_cast<__m512i>(inputs)));
  }
};

}  // namespace

const NarrowKernel kAvx512VnniInt8 = narrow::Loops<narrow::UnsignedInt8<Vnni>>::kernel();
const NarrowKernel kAvx512VnniInt4 = narrow::Loops<narrow::Int4<Vnni>>::kernel();

}  // namespace lockstep::cpu
HWY_POP_ATTRIBUTES
