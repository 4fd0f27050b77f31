// The matrix kernels. kernels.cc includes this once for each instruction set, hence the odd guard.
#if defined(LOCKSTEP_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_MULTIPLY_INL_H
#undef LOCKSTEP_MULTIPLY_INL_H
#else
#define LOCKSTEP_MULTIPLY_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <type_traits>

#include "backend/cpu/kernels.h"

// Products of float32 rows and packed panels of float32, bfloat16, float16 or FP8 weights.
//   Tiles: up to 6 rows by panels of two vectors, whose sums stay in registers, over a depth of
//          1,024.
//   Bound: reading the weights with few rows, and fused multiply-adds with many.
HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;

inline constexpr int64_t kLanes = hn::MaxLanes(Floats());
inline constexpr int64_t kPanel = 2 * kLanes;
static_assert(kWidestPanel % kPanel == 0);

inline constexpr int kRegisters = HWY_ARCH_ARM_A64 || kLanes == 16 ? 32 : 16;
inline constexpr int kTileRows = 6;
// A tile's inputs of this depth stay in the first cache, and a task's weights in the second.
inline constexpr int64_t kBlockDepth = 1024;
inline constexpr int64_t kPrefetchBytes = 1024;

HWY_INLINE float sum_of(Vec v) {
  return hn::GetLane(hn::SumOfLanes(Floats(), v));
}

HWY_INLINE void load_panel(const float* weights, Vec& low, Vec& high) {
  low = hn::LoadU(Floats(), weights);
  high = hn::LoadU(Floats(), weights + kLanes);
}

HWY_INLINE void load_panel(const hwy::float16_t* weights, Vec& low, Vec& high) {
  const hn::Rebind<hwy::float16_t, Floats> halves;
  low = hn::PromoteTo(Floats(), hn::LoadU(halves, weights));
  high = hn::PromoteTo(Floats(), hn::LoadU(halves, weights + kLanes));
}

HWY_INLINE void load_panel(const hwy::bfloat16_t* weights, Vec& low, Vec& high) {
  const hn::RebindToUnsigned<Floats> words;
  const auto pairs = hn::LoadU(words, reinterpret_cast<const uint32_t*>(weights));
  low = hn::BitCast(Floats(), hn::ShiftLeft<16>(pairs));
  high = hn::BitCast(Floats(), hn::And(pairs, hn::Set(words, 0xffff0000U)));
}

// E4M3 values divided by this. Their bits, moved into a float16's fields, give just that, and the
// hardware widens even subnormal float16 at full speed.
inline constexpr float kFp8Unit = 256;

HWY_INLINE Vec load_fp8(const int8_t* values) {
  const hn::Rebind<int16_t, Floats> shorts;
  const auto extended = hn::PromoteTo(shorts, hn::LoadU(hn::Rebind<int8_t, Floats>(), values));
  const auto second_sign = hn::Set(shorts, int16_t{0x4000});
  const auto bits = hn::AndNot(second_sign, hn::ShiftLeft<7>(extended));
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
}

HWY_INLINE void load_panel(const int8_t* weights, Vec& low, Vec& high) {
  low = load_fp8(weights);
  high = load_fp8(weights + kLanes);
}

template <class Weight>
inline constexpr bool kIsFp8 = std::is_same_v<Weight, int8_t>;

// Some of the depth of a matrix. In FP8, so little that each output has one scale.
struct Slab : Panels {
  const float* factors = nullptr;  // What to multiply each output's sum by, in whole panels.
};

// Out of line, since a copy for each sum of each tile would double the time to compile.
HWY_NOINLINE inline void store_floats(const float* values, float* out, int64_t count, bool add) {
  for (int64_t i = 0; i < count; ++i) out[i] = add ? out[i] + values[i] : values[i];
}

// Stores the first `count` lanes of kVectors, which may be more than all.
template <int kVectors = 1>
HWY_INLINE void store_sums(const Vec* sums, float* out, int64_t count, bool add) {
  if (HWY_LIKELY(count >= kVectors * kLanes)) {
    LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v, out += kLanes) {
      hn::StoreU(add ? hn::Add(sums[v], hn::LoadU(Floats(), out)) : sums[v], Floats(), out);
    }
    return;
  }
  float lanes[kVectors * kLanes];
  LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
    hn::StoreU(sums[v], Floats(), lanes + v * kLanes);
  }
  store_floats(lanes, out, count, add);
}

// kRows rows times kPanels panels. Each sum runs through the depth in order in a lane of its own,
// so the shape of the tile has no bearing on the result.
template <class Weight, int kRows, int kPanels>
HWY_NOINLINE void multiply_tile(const InRows& in, const Slab& weights, int64_t first_output,
                                const OutRows& out, bool add) {
  const float* rows[kRows];
  Vec sums[kRows][2 * kPanels];
  LOCKSTEP_UNROLL for (int r = 0; r < kRows; ++r) {
    rows[r] = in[r];
    LOCKSTEP_UNROLL for (int v = 0; v < 2 * kPanels; ++v) sums[r][v] = hn::Zero(Floats());
  }
  const Weight* at =
      reinterpret_cast<const Weight*>(weights.data) + first_output / kPanel * weights.panel_stride;
  for (int64_t d = 0; d < weights.depth; ++d, at += weights.depth_stride) {
    LOCKSTEP_UNROLL for (int p = 0; p < kPanels; ++p) {
      const Weight* panel = at + p * weights.panel_stride;
      hwy::Prefetch(reinterpret_cast<const char*>(panel) + kPrefetchBytes);
      Vec low;
      Vec high;
      load_panel(panel, low, high);
      LOCKSTEP_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec x = hn::Set(Floats(), rows[r][d]);
        sums[r][2 * p] = hn::MulAdd(x, low, sums[r][2 * p]);
        sums[r][2 * p + 1] = hn::MulAdd(x, high, sums[r][2 * p + 1]);
      }
    }
  }
  LOCKSTEP_UNROLL for (int r = 0; r < kRows; ++r) {
    if constexpr (kIsFp8<Weight>) {
      LOCKSTEP_UNROLL for (int v = 0; v < 2 * kPanels; ++v) {
        const float* factors = weights.factors + first_output + v * kLanes;
        sums[r][v] = hn::Mul(sums[r][v], hn::LoadU(Floats(), factors));
      }
    }
    store_sums<2 * kPanels>(sums[r], out[r] + first_output, weights.outputs - first_output, add);
  }
}

// Up to kRows rows times every panel. Fewer rows take more panels at once, which hides the latency
// of the sums and keeps several streams of weights coming from memory.
template <class Weight, int kRows = kTileRows>
void multiply_rows(const InRows& in, const Slab& weights, const OutRows& out, bool add) {
  if constexpr (kRows > 1) {
    if (in.count < kRows) return multiply_rows<Weight, kRows - 1>(in, weights, out, add);
  }
  // Besides its sums, a tile keeps one panel's weights and an input for each row in registers.
  constexpr int kRoom = (kRegisters - 2 - kRows) / (2 * kRows);
  constexpr int kPanels = kRoom >= 4 ? 4 : kRoom >= 2 ? 2 : 1;
  int64_t first = 0;
  for (; first + (kPanels - 1) * kPanel < weights.outputs; first += kPanels * kPanel) {
    multiply_tile<Weight, kRows, kPanels>(in, weights, first, out, add);
  }
  for (; first < weights.outputs; first += kPanel) {
    multiply_tile<Weight, kRows, 1>(in, weights, first, out, add);
  }
}

HWY_INLINE void find_factors(const Panels& weights, int64_t depth, float* factors) {
  const BlockScales& scales = weights.scales;
  const float* column = scales.data + depth / scales.block_cols;
  const int shift = std::countr_zero(static_cast<uint64_t>(scales.block_rows));
  for (int64_t o = 0; o < weights.outputs; ++o) {
    factors[o] = kFp8Unit * column[((scales.first_row + o) >> shift) * scales.stride];
  }
}

template <class Weight>
void multiply_blocks(InRows in, const Panels& weights, const OutRows& out, bool add) {
  const int64_t step = kIsFp8<Weight> ? weights.scales.block_cols : kBlockDepth;
  float factors[kIsFp8<Weight> ? kMostTaskOutputs : 1] = {};
  for (int64_t d = 0; d < weights.depth; d += step) {
    Slab block{weights, factors};
    block.data += d * weights.depth_stride * sizeof(Weight);
    block.depth = std::min(step, weights.depth - d);
    if constexpr (kIsFp8<Weight>) find_factors(weights, d, factors);
    const InRows inputs{in.data + d, in.stride, in.count, in.index};
    for (int64_t r = 0; r < in.count; r += kTileRows) {
      multiply_rows<Weight>(inputs.slice(r, in.count - r), block, {out[r], out.stride},
                            add || d > 0);
    }
  }
}

inline void multiply(const InRows& in, const Panels& weights, const OutRows& out, bool add) {
  if (weights.dtype == DType::kBF16) {
    multiply_blocks<hwy::bfloat16_t>(in, weights, out, add);
  } else if (weights.dtype == DType::kF16) {
    multiply_blocks<hwy::float16_t>(in, weights, out, add);
  } else if (weights.dtype == DType::kF8E4M3) {
    multiply_blocks<int8_t>(in, weights, out, add);
  } else {
    multiply_blocks<float>(in, weights, out, add);
  }
}

inline constexpr int kTileKeys = 4;
inline constexpr int kTileQueries = 3;

// Up to kQueries queries times kTileKeys keys.
template <int kQueries = kTileQueries>
HWY_INLINE void score_tile(const InRows& queries, const InRows& keys, int64_t depth,
                           const OutRows& out) {
  if constexpr (kQueries > 1) {
    if (queries.count < kQueries) return score_tile<kQueries - 1>(queries, keys, depth, out);
  }
  Vec sums[kQueries][kTileKeys];
  LOCKSTEP_UNROLL for (int q = 0; q < kQueries; ++q) {
    LOCKSTEP_UNROLL for (int k = 0; k < kTileKeys; ++k) sums[q][k] = hn::Zero(Floats());
  }
  for (int64_t d = 0; d < depth; d += kLanes) {
    LOCKSTEP_UNROLL for (int k = 0; k < kTileKeys; ++k) {
      const Vec key = hn::LoadU(Floats(), keys.data + k * keys.stride + d);
      LOCKSTEP_UNROLL for (int q = 0; q < kQueries; ++q) {
        const Vec query = hn::LoadU(Floats(), queries.data + q * queries.stride + d);
        sums[q][k] = hn::MulAdd(query, key, sums[q][k]);
      }
    }
  }
  LOCKSTEP_UNROLL for (int q = 0; q < kQueries; ++q) {
    LOCKSTEP_UNROLL for (int k = 0; k < kTileKeys; ++k) out[q][k] = sum_of(sums[q][k]);
  }
}

inline void score(const InRows& queries, const InRows& keys, int64_t depth, const OutRows& out) {
  for (int64_t k = 0; k < keys.count; k += kTileKeys) {
    for (int64_t q = 0; q < queries.count; q += kTileQueries) {
      score_tile(queries.slice(q, queries.count - q), keys.slice(k, kTileKeys), depth,
                 {out[q] + k, out.stride});
    }
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
