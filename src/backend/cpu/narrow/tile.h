#pragma once

#include "backend/cpu/narrow/prelude.h"

// The loops of every NarrowKernel. They are built from an Isa, which has
//   Floats, Ints   vectors of kLanes, in the compiler's vector extension
//   kTileRows      as many as leave the sums of two vectors each in registers
//   fma, broadcast
// and a Format, which says how to multiply one word of weights:
//   kCols, kHeaderWords, kSteps   a group's weights, and its words before and of codes
//   kParts, part                  a word unpacks into kParts words, each to meet one of inputs
//   round, start, dot, finish     a group's inputs, and the three stages of its sums
namespace lockstep::cpu::narrow {

template <class Vector>
HWY_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof(vector));
  return vector;
}

// A group of inputs. Each stands for `scale` times its code.
template <int kWords>
struct [[gnu::may_alias]] RoundedGroup {
  float scale;
  float total;    // Of what they stand for.
  int32_t start;  // -128 times the sum of the codes.
  int32_t words[kWords];
};

// What the formats of integer weights share. An Isa's dot_bytes(sums, weights, inputs) adds four
// products of bytes to each lane.
template <class Set, Quantization kQuantization>
struct IntegerFormat {
  using Isa = Set;
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  static constexpr int kCols = group_cols(kQuantization);
  static constexpr int kHeaderWords = 1;
  static constexpr int kSteps = group_bytes(kQuantization) / 4 - kHeaderWords;
  static constexpr int kParts = kCols / 4 / kSteps;
  using Input = RoundedGroup<kSteps * kParts>;

  // Magnitudes order as their bits do, with NaN on top, from where it reaches the results.
  static HWY_INLINE int32_t top_bits(const float* values, int count) {
    int32_t top = 0;
    for (int i = 0; i < count; ++i) top = std::max(top, load<int32_t>(values + i) & INT32_MAX);
    return top;
  }

  // The float whose bits are `top` becomes 127.
  static HWY_INLINE Input round_to(int32_t top, const float* values) {
    const auto largest = load<float>(&top);
    const float inverse = largest > 1e-30F ? 127 / largest : 0;
    int8_t codes[kCols];
    int32_t code_sum = 0;
    for (int i = 0; i < kCols; ++i) {
      // The last bit of this sum is worth 1.
      const float sum = values[i] * inverse + 0x1.8p23F;
      codes[i] = static_cast<int8_t>(load<int32_t>(&sum));
      code_sum += codes[i];
    }
    const float scale = largest / 127;
    Input input{scale, scale * static_cast<float>(code_sum), -128 * code_sum};
    std::memcpy(input.words, codes, sizeof(codes));
    return input;
  }

  static Input round(const float* values) { return round_to(top_bits(values, kCols), values); }
  static HWY_INLINE Ints start(const Input& /*input*/) { return Ints{}; }
  static HWY_INLINE Ints dot(Ints dots, Ints weights, Ints inputs) {
    return Isa::dot_bytes(dots, weights, inputs);
  }

  static HWY_INLINE Floats add_scaled(Ints dots, Floats scales, const Input& input, Floats sums) {
    return Isa::fma(__builtin_convertvector(dots, Floats), scales * input.scale, sums);
  }
};

// For a dot_bytes that takes the weights as signed.
template <class Isa>
struct SignedInt8 : IntegerFormat<Isa, Quantization::kInt8> {
  using Base = IntegerFormat<Isa, Quantization::kInt8>;
  using typename Base::Floats, typename Base::Input, typename Base::Ints;

  static HWY_INLINE Ints part(Ints word, int /*part*/) { return word ^ ~0x7f7f7f7f; }
  static HWY_INLINE Floats finish(Ints dots, const int32_t* header, const Input& input,
                                  Floats sums) {
    return Base::add_scaled(dots, load<Floats>(header), input, sums);
  }
};

// For one that takes them as unsigned: each is 128 too large, so the sums start that much lower.
template <class Isa>
struct UnsignedInt8 : SignedInt8<Isa> {
  using typename SignedInt8<Isa>::Input, typename SignedInt8<Isa>::Ints;

  static HWY_INLINE Ints start(const Input& input) { return Isa::broadcast(&input.start); }
  static HWY_INLINE Ints part(Ints word, int /*part*/) { return word; }
};

// Here the weights' bytes are below 16, so dot_bytes may take them as signed or not.
template <class Isa>
struct Int4 : IntegerFormat<Isa, Quantization::kInt4> {
  using Base = IntegerFormat<Isa, Quantization::kInt4>;
  using typename Base::Floats, typename Base::Input, typename Base::Ints;

  static HWY_INLINE Ints part(Ints word, int part) { return word >> 4 * part & 0x0f0f0f0f; }
  static HWY_INLINE Floats finish(Ints dots, const int32_t* header, const Input& input,
                                  Floats sums) {
    const Ints pairs = load<Ints>(header);
    sums = Base::add_scaled(dots, reinterpret_cast<Floats>(pairs << 16), input, sums);
    const auto totals = reinterpret_cast<Floats>(Isa::broadcast(&input.total));
    return Isa::fma(reinterpret_cast<Floats>(pairs & ~0xffff), totals, sums);
  }
};

template <class Format>
class Loops {
 public:
  static constexpr NarrowKernel kernel() {
    return {kPanel, Format::kCols, kWords, sizeof(Input) / sizeof(float), round, multiply};
  }

 private:
  using Isa = typename Format::Isa;
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  using Input = typename Format::Input;

  static constexpr int64_t kLanes = Isa::kLanes;
  static constexpr int64_t kPanel = 2 * kLanes;
  static constexpr int64_t kWords = Format::kHeaderWords + Format::kSteps;
  // Memory delivers several streams faster than one.
  static constexpr int64_t kTilePanels = 4;
  static constexpr int64_t kPrefetchWords = 256;
  static constexpr int64_t kLineWords = 16;

  static void round(const float* in, int64_t count, float* out) {
    for (int64_t first = 0; first < count; first += Format::kCols) {
      float values[Format::kCols];
      if (first + Format::kCols <= count) {
        std::memcpy(values, in + first, sizeof(values));
      } else {
        std::fill(std::copy(in + first, in + count, values), values + Format::kCols, 0.0F);
      }
      reinterpret_cast<Input*>(out)[first / Format::kCols] = Format::round(values);
    }
  }

  static HWY_INLINE const int32_t* next_word(const int32_t* at) {
    for (int64_t i = 0; i < kPanel; i += kLineWords) __builtin_prefetch(at + kPrefetchWords + i);
    return at + kPanel;
  }

  // One group of one panel, times kRows rows.
  template <int kRows>
  static HWY_INLINE void add_group(const int32_t* header, const Input* const* rows, int64_t group,
                                   Floats (&sums)[kRows][2]) {
    const Input* inputs[kRows];
    Ints dots[kRows][2];
    LOCKSTEP_UNROLL for (int r = 0; r < kRows; ++r) {
      inputs[r] = rows[r] + group;
      // Or else the compiler would load the inputs once for all panels, and spill them.
      asm volatile("" : "+r"(inputs[r]));
      dots[r][0] = dots[r][1] = Format::start(*inputs[r]);
    }
    const int32_t* at = Format::kHeaderWords > 0 ? next_word(header) : header;
    _Pragma("GCC unroll 16") for (int step = 0; step < Format::kSteps; ++step) {
      LOCKSTEP_UNROLL for (int part = 0; part < Format::kParts; ++part) {
        const Ints low = Format::part(load<Ints>(at), part);
        const Ints high = Format::part(load<Ints>(at + kLanes), part);
        LOCKSTEP_UNROLL for (int r = 0; r < kRows; ++r) {
          const Ints word = Isa::broadcast(&inputs[r]->words[step * Format::kParts + part]);
          dots[r][0] = Format::dot(dots[r][0], low, word);
          dots[r][1] = Format::dot(dots[r][1], high, word);
        }
      }
      at = next_word(at);
    }
    LOCKSTEP_UNROLL for (int r = 0; r < kRows; ++r) {
      LOCKSTEP_UNROLL for (int v = 0; v < 2; ++v) {
        sums[r][v] = Format::finish(dots[r][v], header + v * kLanes, *inputs[r], sums[r][v]);
      }
    }
  }

  // All of `in`, which is at most kRows rows, times up to kTilePanels panels.
  template <int kRows = Isa::kTileRows>
  static HWY_NOINLINE void multiply_tile(const InRows& in, const Panels& weights, Range outputs,
                                         const OutRows& out) {
    if constexpr (kRows > 1) {
      if (in.count < kRows) return multiply_tile<kRows - 1>(in, weights, outputs, out);
    }
    const Input* rows[kRows];
    LOCKSTEP_UNROLL for (int r = 0; r < kRows; ++r) rows[r] = reinterpret_cast<const Input*>(in[r]);
    const int64_t panels = ceil_div(outputs.size(), kPanel);
    const int64_t stride = weights.panel_stride;
    const auto* at =
        reinterpret_cast<const int32_t*>(weights.data) + outputs.begin / kPanel * stride;
    Floats sums[kTilePanels][kRows][2] = {};
    for (int64_t group = 0; group < weights.depth; ++group, at += kWords * kPanel) {
      for (int64_t p = 0; p < panels; ++p) add_group<kRows>(at + p * stride, rows, group, sums[p]);
    }
    for (int r = 0; r < kRows; ++r) {
      for (int64_t p = 0; p < panels; ++p) {
        const int64_t first = outputs.begin + p * kPanel;
        if (first + kPanel <= outputs.end) {
          std::memcpy(out[r] + first, sums[p][r], sizeof(sums[p][r]));
        } else {
          std::memcpy(out[r] + first, sums[p][r], (outputs.end - first) * sizeof(float));
        }
      }
    }
  }

  static void multiply(const InRows& in, const Panels& weights, const OutRows& out) {
    constexpr int64_t kWidth = kTilePanels * kPanel;
    const int64_t tiles = ceil_div(in.count, Isa::kTileRows);
    for (int64_t first = 0; first < weights.outputs; first += kWidth) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const Range rows = split(in.count, tiles, tile);
        multiply_tile(in.slice(rows.begin, rows.size()), weights,
                      {first, std::min(first + kWidth, weights.outputs)},
                      {out[rows.begin], out.stride});
      }
    }
  }
};

}  // namespace lockstep::cpu::narrow
