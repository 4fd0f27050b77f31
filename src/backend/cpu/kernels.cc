#include "backend/cpu/kernels.h"

#include <algorithm>
#include <cmath>

#include "backend/cpu/narrow/narrow.h"
#include "base/random.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

// Highway compiles this file once for each instruction set that is not disabled. SVE's vectors
// have no size, so they cannot form the arrays that a tile needs.
#define HWY_DISABLED_TARGETS                                                                     \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_BASELINE_TARGETS) | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | \
   HWY_SVE2_128)
#define HWY_TARGET_INCLUDE "backend/cpu/kernels.cc"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include "backend/cpu/four_bit-inl.h"
#include "backend/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// Up to a vector's worth of `count` values, and `fill` in the other lanes.
HWY_INLINE Vec load_some(const float* values, int64_t count, float fill) {
  if (HWY_LIKELY(count >= kLanes)) return hn::LoadU(Floats(), values);
  float lanes[kLanes];
  for (int64_t i = 0; i < kLanes; ++i) lanes[i] = i < count ? values[i] : fill;
  return hn::LoadU(Floats(), lanes);
}

float dot(const float* a, const float* b, int64_t count) {
  constexpr int kChains = 4;
  Vec sums[kChains];
  LOCKSTEP_UNROLL for (Vec& sum : sums) sum = hn::Zero(Floats());
  int64_t i = 0;
  while (i + kChains * kLanes <= count) {
    LOCKSTEP_UNROLL for (Vec& sum : sums) {
      sum = hn::MulAdd(hn::LoadU(Floats(), a + i), hn::LoadU(Floats(), b + i), sum);
      i += kLanes;
    }
  }
  Vec sum = hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3]));
  for (; i < count; i += kLanes) {
    sum = hn::MulAdd(load_some(a + i, count - i, 0), load_some(b + i, count - i, 0), sum);
  }
  return sum_of(sum);
}

float largest(const float* values, int64_t count) {
  const Vec infinity = hn::Set(Floats(), INFINITY);
  Vec best = hn::Neg(infinity);
  for (int64_t i = 0; i < count; i += kLanes) {
    // Instruction sets disagree on the maximum of a NaN, so none may get that far.
    const Vec v = load_some(values + i, count - i, -INFINITY);
    best = hn::Max(best, hn::IfThenElse(hn::Lt(v, infinity), v, infinity));
  }
  const float result = hn::GetLane(hn::MaxOfLanes(Floats(), best));
  return result == INFINITY ? NAN : result;
}

double exponentiate(const float* in, float shift, float scale, float* out, int64_t count) {
  // A float32 sum over a whole vocabulary would drop its many small terms.
  constexpr int64_t kRun = 32 * kLanes;
  double total = 0;
  for (int64_t begin = 0; begin < count; begin += kRun) {
    Vec sum = hn::Zero(Floats());
    for (int64_t i = begin; i < std::min(count, begin + kRun); i += kLanes) {
      const Vec x =
          hn::Mul(hn::Sub(load_some(in + i, count - i, -INFINITY), hn::Set(Floats(), shift)),
                  hn::Set(Floats(), scale));
      // Below this the result is subnormal, which is slow to compute with and adds nothing.
      const Vec floor = hn::Set(Floats(), -87.0F);
      const Vec y = hn::IfThenZeroElse(hn::Lt(x, floor), hn::Exp(Floats(), hn::Max(x, floor)));
      store_sums(&y, out + i, count - i, /*add=*/false);
      sum = hn::Add(sum, y);
    }
    total += sum_of(sum);
  }
  return total;
}

void gate(float* gate, const float* up, int64_t count) {
  const Vec limit = hn::Set(Floats(), 80.0F);  // Keeps exp() in range.
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec x = load_some(gate + i, count - i, 0);
    const Vec decay = hn::Exp(Floats(), hn::Clamp(hn::Neg(x), hn::Neg(limit), limit));
    const Vec silu = hn::Div(x, hn::Add(hn::Set(Floats(), 1.0F), decay));
    const Vec product = hn::Mul(silu, load_some(up + i, count - i, 0));
    store_sums(&product, gate + i, count - i, /*add=*/false);
  }
}

void widen_bf16(const uint16_t* in, float* out, int64_t count) {
  const hn::RebindToUnsigned<Floats> words;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto bits = hn::PromoteTo(words, hn::LoadU(hn::Rebind<uint16_t, Floats>(), in + i));
    hn::StoreU(hn::BitCast(Floats(), hn::ShiftLeft<16>(bits)), Floats(), out + i);
  }
  for (; i < count; ++i) out[i] = bf16_to_float(in[i]);
}

void widen_fp8(const int8_t* in, float scale, float* out, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    hn::StoreU(hn::Mul(load_fp8(in + i), hn::Set(Floats(), kFp8Unit * scale)), Floats(), out + i);
  }
  convert(in + i, DType::kF8E4M3, out + i, DType::kF32, count - i);
  for (; i < count; ++i) out[i] *= scale;
}

double bound_noise(uint64_t key, uint64_t first) {
  uint32_t top = 0;
  for (int64_t i = 0; i < kNoiseRun; ++i) {
    top = std::max(top, static_cast<uint32_t>(random_bits(key, first + i) >> 32));
  }
  return top * 0x1p-32 + 0x1p-23;  // A unit is the leading 23 bits, and half of the last.
}

// Highway 1.0.3 has neither these instructions nor targets that tell whether they are there.
Kernels with_narrow_kernels(Kernels table) {
  [[maybe_unused]] const auto use = [&](const char* name, const NarrowKernel& int8,
                                        const NarrowKernel& int4) {
    table.name = name;
    table.int8 = &int8;
    table.int4 = &int4;
  };
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  use(HWY_TARGET == HWY_AVX2 ? "AVX2" : "AVX512", kAvx2Int8, kAvx2Int4);
  if (HWY_TARGET == HWY_AVX3 && __builtin_cpu_supports("avx512vnni")) {
    const bool bf16 = __builtin_cpu_supports("avx512bf16");
    use(bf16 ? "AVX512_VNNI_BF16" : "AVX512_VNNI", kAvx512VnniInt8, kAvx512VnniInt4);
    if (bf16) table.bf16 = &kAvx512Bf16;
  }
#elif defined(__aarch64__) && HWY_TARGET == HWY_NEON
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) use("NEON_DOT", kNeonDotInt8, kNeonDotInt4);
#endif
  return table;
}

const Kernels* kernels() {
  static const Kernels table = with_narrow_kernels(
      {hwy::TargetName(HWY_TARGET), kPanel, multiply, multiply_four_bit, score, dot, largest,
       exponentiate, gate, widen_bf16, widen_fp8, bound_noise, &kPortableInt8, &kPortableInt4});
  return &table;
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(kernels);

const Kernels& best_kernels() {
  return *HWY_DYNAMIC_DISPATCH(kernels)();
}

}  // namespace lockstep::cpu
#endif
