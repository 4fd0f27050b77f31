#include "backend/cpu/narrow/tile.h"

// The products of tile.h for int8 and int4 on any processor: 2 rows by two vectors of 4 outputs.
namespace lockstep::cpu {
namespace {

struct Portable {
  using Floats [[gnu::vector_size(16)]] = float;
  using Ints [[gnu::vector_size(16)]] = int32_t;
  using Shorts [[gnu::vector_size(16)]] = int16_t;
  static constexpr int kLanes = 4;
  static constexpr int kTileRows = 2;

  static HWY_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
  static HWY_INLINE Ints broadcast(const void* word) {
    return Ints{} + narrow::load<int32_t>(word);
  }

  // No code is -128, so two products fit 16 bits.
  static HWY_INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
    const auto a = reinterpret_cast<Shorts>(weights);
    const auto b = reinterpret_cast<Shorts>(inputs);
    const auto pairs = reinterpret_cast<Ints>((a >> 8) * (b >> 8) + (a << 8 >> 8) * (b << 8 >> 8));
    return sums + (pairs >> 16) + (pairs << 16 >> 16);
  }
};

}  // namespace

const NarrowKernel kPortableInt8 = narrow::Loops<narrow::SignedInt8<Portable>>::kernel();
const NarrowKernel kPortableInt4 = narrow::Loops<narrow::Int4<Portable>>::kernel();

}  // namespace lockstep::cpu
