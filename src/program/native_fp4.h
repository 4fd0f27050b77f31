#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "program/program.h"

// Which products may run on Blackwell's FP4 tensor cores, and the memory that they take there. The
// account of memory and the kernels in backend/cuda/gemm/blackwell both go by this.
namespace lockstep {

// A product must restore its weights to the tensor cores' layout first, which takes about as long
// as widening them for half so many rows. That is an estimate.
inline constexpr int kLeastNativeFp4Rows = 128;

// The tensor cores read scales in tiles of so many rows, and of 4 scales for 16 columns each.
inline constexpr int kFp4TileRows = 128;
inline constexpr int kFp4TileCols = 64;

struct Fp4Shape {
  int64_t rows = 0;      // Of the input, for all matrices together.
  int64_t matrices = 1;  // Those that may get a row.
  int64_t height = 0;    // Of each. If it is gated, it has the rows of gate and of up.
  int64_t cols = 0;
  bool gated = false;

  int64_t restored_at_once() const;                                       // Matrices.
  int64_t input_bands() const { return rows / kFp4TileRows + matrices; }  // Of kFp4TileRows.
};

// Where each array of one product begins, in bytes.
struct Fp4Scratch {
  static constexpr int64_t kGroupBytes = 64;

  explicit Fp4Scratch(const Fp4Shape& shape);

  int64_t groups = 0;
  int64_t input_factors = 0;
  int64_t input_codes = 0;
  int64_t input_scales = 0;
  int64_t weight_codes = 0;
  int64_t weight_scales = 0;
  int64_t sums = 0;  // If it is gated.
  int64_t end = 0;
};

// Whether the checkpoint asks for FP4 activations for this matrix, and its shape suits the tiles.
bool suits_native_fp4(const Buffer& weight);

// The most that any product needs. 0 if none can use them, as in deterministic mode.
int64_t native_fp4_bytes(const Program& program);

inline bool wants_native_fp4(const Layout& layout, const Program& program) {
  return layout.device == Device::kCuda && native_fp4_bytes(program) > 0;
}

// For the log. `obstacle` is empty if they are in use.
std::string describe_fp4_choice(std::string_view obstacle);

}  // namespace lockstep
