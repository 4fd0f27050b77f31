#pragma once

#include "backend/cpu/narrow/prelude.h"

// The loops of every NarrowKernel. They are built from an Isa, which has
//   Floats, Ints   vectors of kLanes, in the compiler's vector extension
//   kTileRows      as many as leave the sums of two vectors each in registers
//   fma, broadcast
// and a Format, which says how to multiply one word of weights:
//   kHeaderWords, kBlocks       a group's words before its codes, and its blocks of kBlockCols
//   kSteps                      the words of codes in a block
//   kParts, part                a word unpacks into kParts words, each to meet one of inputs
//   round, start, dot, finish   a block's inputs, and the three stages of its sums
namespace lockstep::cpu::narrow {

template <class Vector>
HWY_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof(vector));
  return vector;
}

// A block of inputs. Each stands for `scale` times its code.
struct [[gnu::may_alias]] RoundedBlock {
  float scale;
  float total;    // Of what they stand for.
  int32_t start;  // -128 times the sum of the codes.
  int32_t words[kBlockCols / 4];
};

// What the formats of integer weights share. An Isa's dot_bytes(sums, weights, inputs) adds four
// products of bytes to each lane.
template <class Set, Quantization kQuantization>
struct IntegerFormat {
  using Isa = Set;
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  using Input = RoundedBlock;
  static constexpr int kHeaderWords = 1;
  static constexpr int kBlocks = group_cols(kQuantization) / kBlockCols;
  static constexpr int kSteps = (group_bytes(kQuantization) / 4 - kHeaderWords) / kBlocks;
  static constexpr int kParts = kBlockCols / 4 / kSteps;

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
    int8_t codes[kBlockCols];
    int32_t code_sum = 0;
    for (int i = 0; i < kBlockCols; ++i) {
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

  static Input round(const float* values) { return round_to(top_bits(values, kBlockCols), values); }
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
  static constexpr NarrowKernel kernel() noexcept {
    return {kPanel, kGroupWidth, kWords, Format::kBlocks * sizeof(Input) / sizeof(float),
            round,  multiply};
  }

 private:
  using Isa = typename Format::Isa;
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  using Input = typename Format::Input;

  static constexpr int64_t kLanes = Isa::kLanes;
  static constexpr int64_t kPanel = 2 * kLanes;
  static constexpr int64_t kGroupWidth = Format::kBlocks * kBlockCols;
  static constexpr int64_t kWords = Format::kHeaderWords + Format::kBlocks * Format::kSteps;
  // Memory delivers several streams faster than one.
  static constexpr int64_t kTilePanels = 4;
  static constexpr int64_t kLineWords = 16;
  // With AVX-512, the sums of this many rows fit in registers for all of a tile's panels at once.
  static constexpr int kFewRows = 3;
  static constexpr bool kWide = kLanes == kLineWords;

  static void round(const float* in, int64_t count, float* out) {
    for (int64_t first = 0; first < round_up(count, kGroupWidth); first += kBlockCols) {
      float values[kBlockCols];
      if (first + kBlockCols <= count) {
        std::memcpy(values, in + first, sizeof(values));
      } else {
        for (int i = 0; i < kBlockCols; ++i) values[i] = first + i < count ? in[first + i] : 0;
      }
      reinterpret_cast<Input*>(out)[first / kBlockCols] = Format::round(values);
    }
  }

  // Zen 3 gains by a short prefetch into the first cache. With AVX-512, Zen 4 loses a third by it:
  // there few rows are best left to the hardware, and more by a long one into the second cache.
  template <int kRows>
  static HWY_INLINE void prefetch_after(const int32_t* at) {
    for (int64_t i = 0; i < kPanel; i += kLineWords) {
      if constexpr (!kWide) {
        __builtin_prefetch(at + 128 + i);
      } else if constexpr (kRows > kFewRows) {
        __builtin_prefetch(at + 512 + i, /*rw=*/0, /*locality=*/1);
      }
    }
  }

  template <int kRows>
  static HWY_INLINE void add_word(const int32_t* at, const Input* const* inputs, int step,
                                  Ints (&dots)[kRows][2]) {
    LOCKSTEP_UNROLL for (int part = 0; part < Format::kParts; ++part) {
      const Ints low = Format::part(load<Ints>(at), part);
      const Ints high = Format::part(load<Ints>(at + kLanes), part);
      LOCKSTEP_UNROLL for (int r = 0; r < kRows; ++r) {
        const Ints word = Isa::broadcast(&inputs[r]->words[step * Format::kParts + part]);
        dots[r][0] = Format::dot(dots[r][0], low, word);
        dots[r][1] = Format::dot(dots[r][1], high, word);
      }
    }
  }

  // One block of kPanels panels, which lie `stride` apart, times kRows rows.
  template <int kRows, int kPanels>
  static HWY_INLINE void add_block(const int32_t* panel, int64_t stride, const Input* const* rows,
                                   uint64_t block, Floats (*sums)[kRows][2]) {
    const int32_t* header = panel + block / Format::kBlocks * kWords * kPanel;
    const int32_t* words = header + block % Format::kBlocks * Format::kSteps * kPanel;
    const Input* inputs[kRows];
    Ints dots[kPanels][kRows][2];
    LOCKSTEP_UNROLL for (int r = 0; r < kRows; ++r) {
      inputs[r] = rows[r] + block;
      // Or else the compiler would load the inputs once for all panels, and spill them.
      asm volatile("" : "+r"(inputs[r]));
      LOCKSTEP_UNROLL for (auto& dot : dots) dot[r][0] = dot[r][1] = Format::start(*inputs[r]);
    }
    _Pragma("GCC unroll 16") for (int step = -Format::kHeaderWords; step < Format::kSteps; ++step) {
      LOCKSTEP_UNROLL for (int p = 0; p < kPanels; ++p) {
        const int32_t* at = words + p * stride + (Format::kHeaderWords + step) * kPanel;
        prefetch_after<kRows>(at);
        if (step >= 0) add_word<kRows>(at, inputs, step, dots[p]);
      }
    }
    LOCKSTEP_UNROLL for (int p = 0; p < kPanels; ++p) {
      LOCKSTEP_UNROLL for (int r = 0; r < kRows; ++r) {
        LOCKSTEP_UNROLL for (int v = 0; v < 2; ++v) {
          sums[p][r][v] = Format::finish(dots[p][r][v], header + p * stride + v * kLanes,
                                         *inputs[r], sums[p][r][v]);
        }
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
    for (int64_t block = 0; block < weights.depth * Format::kBlocks; ++block) {
      int64_t p = 0;
      // Few rows wait on memory, which is quickest when the panels' lines are asked for in turn.
      constexpr int kTogether = kWide && kRows <= kFewRows ? kTilePanels : kTilePanels / kRows;
      if constexpr (kTogether > 1) {
        for (; p + kTogether <= panels; p += kTogether) {
          add_block<kRows, kTogether>(at + p * stride, stride, rows, block, sums + p);
        }
      }
      for (; p < panels; ++p) add_block<kRows, 1>(at + p * stride, stride, rows, block, sums + p);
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
