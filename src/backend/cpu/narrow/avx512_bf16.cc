#include <immintrin.h>

#include "backend/cpu/narrow/prelude.h"

// The products of tile.h for bfloat16 with AVX-512 BF16: 6 rows by two vectors of 16 outputs.
HWY_PUSH_ATTRIBUTES("avx512f,avx512vl,avx512dq,avx512bw,avx512bf16")
#include "backend/cpu/narrow/tile.h"

namespace lockstep::cpu {
namespace {

// Its own Isa and Format. The vectors of Ints that the loops pass around hold float32 sums.
struct Pairs {
  using Isa = Pairs;
  using Floats [[gnu::vector_size(64)]] = float;
  using Ints [[gnu::vector_size(64)]] = int32_t;
  static constexpr int kLanes = 16;
  static constexpr int kTileRows = 6;
  static constexpr int kBlocks = 1;
  static constexpr int kHeaderWords = 0;
  static constexpr int kSteps = kBlockCols / 2;
  static constexpr int kParts = 1;

  struct [[gnu::may_alias]] Input {
    int32_t words[kSteps];
  };

  static HWY_INLINE Ints broadcast(const void* word) {
    return Ints{} + narrow::load<int32_t>(word);
  }

  static Input round(const float* values) {
    uint16_t rounded[kBlockCols];
    for (int i = 0; i < kBlockCols; ++i) rounded[i] = float_to_bf16(values[i]);
    return narrow::load<Input>(rounded);
  }
  static HWY_INLINE Ints start(const Input& /*input*/) { return Ints{}; }
  static HWY_INLINE Ints part(Ints word, int /*part*/) { return word; }
  static HWY_INLINE Ints dot(Ints dots, Ints weights, Ints inputs) {
    return reinterpret_cast<Ints>(_mm512_dpbf16_ps(reinterpret_cast<__m512>(dots),
                                                   reinterpret_cast<__m512bh>(weights),
                                                   reinterpret_cast<__m512bh>(inputs)));
  }
  static HWY_INLINE Floats finish(Ints dots, const int32_t* /*header*/, const Input& /*input*/,
                                  Floats sums) {
    return sums + reinterpret_cast<Floats>(dots);
  }
};

}  // namespace

const NarrowKernel kAvx512Bf16 = narrow::Loops<Pairs>::kernel();

}  // namespace lockstep::cpu
HWY_POP_ATTRIBUTES
