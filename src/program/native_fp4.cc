#include "program/native_fp4.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

// Further experts are restored in further rounds.
constexpr int64_t kMostRestoredCodeBytes = int64_t{128} << 20;

struct Fp4Need {
  const Program& program;

  // `weight` has `count` matrices, which share `rows`.
  int64_t of(BufferId weight, int64_t rows, bool gated, int64_t count = 1) const {
    if (!weight.valid() || !suits_native_fp4(program[weight]) || rows == 0) return 0;
    const Buffer& buffer = program[weight];
    return Fp4Scratch({rows, std::min(rows, count), buffer.capacity / count, buffer.cols, gated})
        .end;
  }

  int64_t of(const op::MlpWeights& weights, int64_t rows, int64_t count = 1) const {
    return std::max(of(weights.gate_up, rows, true, count), of(weights.down, rows, false, count));
  }

  int64_t operator()(const op::Linear& op) const {
    if (program[op.out].dtype == DType::kF32) return 0;
    const Buffer& in = program[op.in];
    return of(op.weight, in.capacity * (in.cols / program[op.weight].cols), false);
  }

  int64_t operator()(const op::Mlp& op) const { return of(op.weights, program[op.in].capacity); }

  int64_t operator()(const op::Experts& op) const {
    const int64_t rows = std::min<int64_t>(program[op.in].capacity, op.round_rows);
    const int64_t places = rows * std::min<int64_t>(program[op.experts].cols, op.count);
    return std::max(of(op.routed, places, op.count), of(op.shared, rows));
  }

  int64_t operator()(const auto& /*op*/) const { return 0; }
};

}  // namespace

int64_t Fp4Shape::restored_at_once() const {
  return std::clamp<int64_t>(kMostRestoredCodeBytes / (height * cols / 2), 1, matrices);
}

Fp4Scratch::Fp4Scratch(const Fp4Shape& shape) {
  const auto take = [&](int64_t bytes) { return std::exchange(end, end + round_up(bytes, 256)); };
  const int64_t band_scales = kFp4TileRows * shape.cols / kNvfp4.block_cols;
  const int64_t bands = ceil_div(shape.height, kFp4TileRows);
  groups = take(shape.matrices * bands * kGroupBytes);
  input_factors = take(shape.matrices * size_of(DType::kF32));
  input_codes = take(shape.rows * shape.cols / 2);
  input_scales = take(shape.input_bands() * band_scales);
  weight_codes = take(shape.restored_at_once() * shape.height * shape.cols / 2);
  weight_scales = take(shape.restored_at_once() * bands * band_scales);
  sums = take(shape.gated ? shape.rows * shape.height * size_of(DType::kBF16) : 0);
}

bool suits_native_fp4(const Buffer& weight) {
  return weight.format.has_fp4_inputs() && weight.format.tensor_scale_rows == kFp4TileRows &&
         weight.capacity > 0 && weight.capacity % 16 == 0 && weight.cols > 0 &&
         weight.cols % kFp4TileCols == 0;
}

int64_t native_fp4_bytes(const Program& program) {
  if (program.deterministic) return 0;
  int64_t most = 0;
  for (const Op& op : program.ops) most = std::max(most, std::visit(Fp4Need{program}, op.body));
  return most;
}

std::string describe_fp4_choice(std::string_view obstacle) {
  if (obstacle.empty()) {
    return fmt::format(
        "NVFP4 products of {} rows or more round their activations to FP4, as the checkpoint asks",
        kLeastNativeFp4Rows);
  }
  return fmt::format(
      "the checkpoint asks for FP4 activations, but they stay in bfloat16 on every rank: {}",
      obstacle);
}

}  // namespace lockstep
