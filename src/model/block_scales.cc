#include "model/block_scales.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace lockstep {

std::optional<ScaleFormat> read_fp8_format(const Config& config) {
  if (!config.has("quantization_config")) return {};
  const Config format = config.object("quantization_config");
  if (format.text("quant_method", "") != "fp8") {
    format.refuse("quant_method", "lockstep runs only \"fp8\" and unquantised checkpoints");
  }
  if (format.integers("weight_block_size") != std::vector<int64_t>{kScaleBlock, kScaleBlock}) {
    format.refuse("weight_block_size", "lockstep runs FP8 only in blocks of [128, 128]");
  }
  format.choice("fmt", {"e4m3"});
  format.choice("activation_scheme", {"dynamic"});
  return format.choice("scale_fmt", {"float", "ue8m0"}) == "ue8m0" ? ScaleFormat::kPowerOfTwo
                                                                   : ScaleFormat::kFloat32;
}

void add_block_scales(Program& program, const WeightTable& table, ScaleFormat input_format) {
  std::vector<BufferId> scaled;
  const auto fit = [&](const WeightSlice& slice, int64_t repeats_after) {
    Buffer& buffer = program.buffers[slice.to.buffer.value];
    if (buffer.dtype != DType::kF8E4M3) return;
    if (buffer.block_rows == 0) {
      buffer.block_rows = buffer.block_cols = kScaleBlock;
      buffer.input_scale_format = input_format;
      scaled.push_back(slice.to.buffer);
    }
    for (const int64_t edge : {slice.rows.begin, slice.to.first_row, repeats_after}) {
      buffer.block_rows = static_cast<int32_t>(std::gcd(buffer.block_rows, edge));
    }
    buffer.block_cols = static_cast<int32_t>(std::gcd(buffer.block_cols, slice.cols.begin));
  };
  for (const WeightSlice& slice : table.plain) fit(slice, 0);
  for (const ExpertSlices& slices : table.of_experts) {
    fit(slices.first, std::gcd(slices.buffer_stride, slices.tensor_stride));
  }

  for (const BufferId id : scaled) {
    const Buffer& weight = program[id];
    const BufferId scales = program.add({weight.name + ".scales", Storage::kWeight, DType::kF32,
                                         Rows::kFixed, ceil_div(weight.capacity, weight.block_rows),
                                         ceil_div(weight.cols, weight.block_cols)});
    program.buffers[id.value].scales = scales;
  }
}

Block scales_of(const Program& program, const Block& block) {
  const Buffer& weight = program[block.buffer];
  return {weight.scales, block.first_row / weight.block_rows,
          ceil_div(block.rows, weight.block_rows), ceil_div(block.cols, weight.block_cols)};
}

// It reads memory in order. The loops take a whole block's width, so they are vectorised even at
// -O2.
void round_blocks(const std::byte* values, DType dtype, int64_t rows, int64_t cols,
                  std::byte* codes, std::vector<float>& scales) {
  constexpr float kLargestFp8 = 448;
  using Run = std::array<float, kScaleBlock>;
  const int64_t blocks = ceil_div(cols, kScaleBlock);
  const auto for_each_run = [&](auto visit) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t block = 0; block < blocks; ++block) {
        const int64_t at = row * cols + block * kScaleBlock;
        const int64_t count = std::min<int64_t>(kScaleBlock, cols - block * kScaleBlock);
        Run run;
        convert(values + at * size_of(dtype), dtype, run.data(), DType::kF32, count);
        std::fill(run.begin() + count, run.end(), 0.0F);
        visit(run, block, at, count);
      }
    }
  };
  std::vector<Run> largest(blocks);  // By column.
  for_each_run([&](Run& run, int64_t block, int64_t /*at*/, int64_t /*count*/) {
    for (int32_t i = 0; i < kScaleBlock; ++i)
      run[i] = std::max(largest[block][i], std::fabs(run[i]));
    largest[block] = run;
  });
  const size_t first = scales.size();
  for (const Run& columns : largest) {
    const float scale = std::ranges::max(columns) / kLargestFp8;
    scales.push_back(scale == 0 ? 1 : scale);
  }
  for_each_run([&](Run& run, int64_t block, int64_t at, int64_t count) {
    const float scale = scales[first + block];
    for (float& value : run) value /= scale;
    convert(run.data(), DType::kF32, codes + at, DType::kF8E4M3, count);
  });
}

}  // namespace lockstep
