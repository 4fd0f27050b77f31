// kernels.cc includes this once for each instruction set, hence the odd guard.
#if defined(LOCKSTEP_FOUR_BIT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_FOUR_BIT_INL_H
#undef LOCKSTEP_FOUR_BIT_INL_H
#else
#define LOCKSTEP_FOUR_BIT_INL_H
#endif

#include "backend/cpu/multiply-inl.h"
#include "base/range.h"

// Products of float32 rows and four-bit weights, as exact as those with float32 weights.
//   Tiles: four panels by a depth of 64 are widened into the first cache, where the float32 kernel
//          multiplies all rows by them.
//   Bound: widening with few rows, and fused multiply-adds with many.
HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

using Integers = hn::RebindToSigned<Floats>;
using IntegerVec = hn::Vec<Integers>;

inline constexpr int64_t kWidenedDepth = 64;

template <class Value>
HWY_INLINE const Value* entries_at(const Panels& panels, int64_t panel, int64_t depth) {
  return reinterpret_cast<const Value*>(panels.data) + panel * panels.panel_stride + depth * kPanel;
}

HWY_INLINE IntegerVec load_bytes(const uint8_t* bytes) {
  return hn::PromoteTo(Integers(), hn::LoadU(hn::Rebind<uint8_t, Floats>(), bytes));
}

// The scales of one group, for one half of a panel.
HWY_INLINE Vec load_scales(const Panels& scales, int64_t panel, int64_t group, int half) {
  if (scales.dtype == DType::kU8) {
    const uint8_t* exponents = entries_at<uint8_t>(scales, panel, group) + half * kLanes;
    return hn::BitCast(Floats(), hn::ShiftLeft<23>(load_bytes(exponents)));
  }
  if (scales.dtype == DType::kF8E4M3) {
    const int8_t* bits = entries_at<int8_t>(scales, panel, group) + half * kLanes;
    return hn::Mul(load_fp8(bits), hn::Set(Floats(), kFp8Unit));
  }
  Vec low;
  Vec high;
  if (scales.dtype == DType::kBF16) {
    load_panel(entries_at<hwy::bfloat16_t>(scales, panel, group), low, high);
  } else if (scales.dtype == DType::kF16) {
    load_panel(entries_at<hwy::float16_t>(scales, panel, group), low, high);
  } else {
    load_panel(entries_at<float>(scales, panel, group), low, high);
  }
  return half == 0 ? low : high;
}

// Of the code in the lowest four bits. Its fields, moved into a float32's, give the right magnitude
// from 1 on. The two below come out as 0.5 and 0.75, and belong at twice that less one.
HWY_INLINE Vec widen_e2m1(IntegerVec codes) {
  const IntegerVec fields = hn::ShiftLeft<22>(hn::And(codes, hn::Set(Integers(), 7)));
  const Vec normal = hn::BitCast(Floats(), hn::Add(fields, hn::Set(Integers(), 126 << 23)));
  const Vec subnormal = hn::MulAdd(normal, hn::Set(Floats(), 2.0F), hn::Set(Floats(), -1.0F));
  return hn::CopySignToAbs(hn::Min(normal, subnormal),
                           hn::BitCast(Floats(), hn::ShiftLeft<28>(codes)));
}

// Widens some columns of one half of a panel, into a panel of float32.
template <Element kElement>
HWY_INLINE void widen_codes(const FourBitPanels& weights, int64_t panel, int half, Range cols,
                            float* out) {
  const int64_t group_cols = weights.format.block_cols;
  const int group_shift = std::countr_zero(static_cast<uint64_t>(group_cols));
  const Vec tensor_scale =
      hn::LoadU(Floats(), weights.tensor_scales + panel * kPanel + half * kLanes);
  Vec scale = hn::Zero(Floats());
  Vec offset = hn::Zero(Floats());
  for (int64_t col = cols.begin; col < cols.end; col += kCodesPerWord) {
    if (col == cols.begin || (col & (group_cols - 1)) == 0) {
      const int64_t group = col >> group_shift;
      scale = hn::Mul(load_scales(weights.scales, panel, group, half), tensor_scale);
      const IntegerVec zero_point =
          weights.format.has_zero_points
              ? load_bytes(entries_at<uint8_t>(weights.zero_points, panel, group) + half * kLanes)
              : hn::Set(Integers(), kInt4Middle);
      offset = hn::Neg(hn::Mul(hn::ConvertTo(Floats(), zero_point), scale));
    }
    const int32_t* words = entries_at<int32_t>(weights.codes, panel, col / kCodesPerWord);
    hwy::Prefetch(reinterpret_cast<const char*>(words + half * kLanes) + kPrefetchBytes);
    IntegerVec codes = hn::LoadU(Integers(), words + half * kLanes);
    LOCKSTEP_UNROLL for (int i = 0; i < kCodesPerWord; ++i, out += kPanel) {
      if constexpr (kElement == Element::kE2M1) {
        hn::StoreU(hn::Mul(widen_e2m1(codes), scale), Floats(), out);
      } else {
        const Vec code = hn::ConvertTo(Floats(), hn::And(codes, hn::Set(Integers(), 15)));
        hn::StoreU(hn::MulAdd(code, scale, offset), Floats(), out);
      }
      codes = hn::ShiftRight<4>(codes);
    }
  }
}

inline void multiply_four_bit(const InRows& in, const FourBitPanels& weights, const OutRows& out) {
  HWY_ALIGN float widened[4][kWidenedDepth * kPanel];
  const int64_t depth = weights.codes.depth * kCodesPerWord;
  for (int64_t first = 0; first < depth; first += kWidenedDepth) {
    const Range cols{first, std::min(depth, first + kWidenedDepth)};
    for (int64_t panel = 0; panel * kPanel < weights.codes.outputs; ++panel) {
      for (int half = 0; half < 2; ++half) {
        float* to = widened[panel] + half * kLanes;
        if (weights.format.element == Element::kE2M1) {
          widen_codes<Element::kE2M1>(weights, panel, half, cols, to);
        } else {
          widen_codes<Element::kInt4>(weights, panel, half, cols, to);
        }
      }
    }
    multiply_blocks<float>({in.data + first, in.stride, in.count, in.index},
                           {.data = reinterpret_cast<const std::byte*>(widened),
                            .outputs = weights.codes.outputs,
                            .depth = cols.size(),
                            .depth_stride = kPanel,
                            .panel_stride = kWidenedDepth * kPanel},
                           out, /*add=*/first > 0);
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
