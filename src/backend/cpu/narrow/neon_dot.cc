#include <arm_neon.h>

#include "backend/cpu/narrow/prelude.h"

// The products of tile.h for int8 and int4 with Arm's sdot: 6 rows by two vectors of 4 outputs.
HWY_PUSH_ATTRIBUTES("arch=armv8.2-a+dotprod")
#include "backend/cpu/narrow/tile.h"

namespace lockstep::cpu {
namespace {

struct NeonDot {
  using Floats = float32x4_t;
  using Ints = int32x4_t;
  static constexpr int kLanes = 4;
  static constexpr int kTileRows = 6;

  static HWY_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static HWY_INLINE Ints broadcast(const void* word) {
    return vdupq_n_s32(narrow::load<int32_t>(word));
  }
  static HWY_INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
    return vdotq_s32(sums, vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(inputs));
  }
};

}  // namespace

const NarrowKernel kNeonDotInt8 = narrow::Loops<narrow::SignedInt8<NeonDot>>::kernel();
const NarrowKernel kNeonDotInt4 = narrow::Loops<narrow::Int4<NeonDot>>::kernel();

}  // namespace lockstep::cpu
HWY_POP_ATTRIBUTES
