#include "model/block_scales.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace lockstep {

namespace {

bool has_companions(const WeightFormat& format) {
  return format.element != Element::kPlain && !format.inline_scales;
}

// `repeats_after` is the rows from one expert's slice to the next one's, or 0.
void fit_blocks(const WeightSlice& slice, int64_t repeats_after, Buffer& buffer) {
  WeightFormat& format = buffer.format;
  const auto shrink = [](int32_t& size, int64_t edge) {
    if (size > 0) size = static_cast<int32_t>(std::gcd(size, edge));
  };
  if (!has_companions(format)) return;
  const int64_t edge = std::gcd(slice.to.first_row, repeats_after);
  shrink(format.block_rows, std::gcd(edge, slice.rows.begin));
  shrink(format.block_cols, slice.cols.begin);
  if (format.is_four_bit()) shrink(format.block_cols, buffer.cols);
  shrink(format.tensor_scale_rows, edge);
}

void add_companions(Program& program, BufferId id) {
  Buffer weight = program[id];
  const WeightFormat& format = weight.format;
  const auto add = [&](const char* suffix, DType dtype, int64_t block_rows, int64_t block_cols) {
    return program.add({weight.name + suffix, Storage::kWeight, dtype, Rows::kFixed,
                        ceil_div(weight.capacity, block_rows), ceil_div(weight.cols, block_cols)});
  };
  weight.scales = add(".scales", dtype_of(format.scale_type), format.block_rows, format.block_cols);
  if (format.has_zero_points) {
    weight.zero_points = add(".zero_points", DType::kU8, format.block_rows, format.block_cols);
  }
  if (format.tensor_scale_rows > 0) {
    weight.tensor_scales = add(".tensor_scales", DType::kF32, format.tensor_scale_rows,
                               weight.cols / format.tensor_scale_cols());
  }
  program.buffers[id.value] = std::move(weight);
}

}  // namespace

void add_block_scales(Program& program, const WeightTable& table) {
  for (const WeightSlice& slice : table.plain) {
    fit_blocks(slice, 0, program.buffers[slice.to.buffer.value]);
  }
  for (const ExpertSlices& slices : table.of_experts) {
    fit_blocks(slices.first, std::gcd(slices.buffer_stride, slices.tensor_stride),
               program.buffers[slices.first.to.buffer.value]);
  }
  const auto buffers = static_cast<int32_t>(program.buffers.size());
  for (BufferId id{0}; id.value < buffers; ++id.value) {
    const bool is_weight = program[id].storage == Storage::kWeight;
    if (is_weight && has_companions(program[id].format)) add_companions(program, id);
  }
}

Block scales_of(const Program& program, const Block& block) {
  const WeightFormat& format = program[block.buffer].format;
  return {program[block.buffer].scales, block.first_row / format.block_rows,
          ceil_div(block.rows, format.block_rows), ceil_div(block.cols, format.block_cols)};
}

Block zero_points_of(const Program& program, const Block& block) {
  Block zero_points = scales_of(program, block);
  zero_points.buffer = program[block.buffer].zero_points;
  return zero_points;
}

void write_tensor_scales(const Program& program, const Block& block, float scale, float input_scale,
                         WeightSink& sink) {
  const Buffer& weight = program[block.buffer];
  const int64_t rows = weight.format.tensor_scale_rows;
  const Block scales{weight.tensor_scales, block.first_row / rows, ceil_div(block.rows, rows),
                     weight.format.tensor_scale_cols()};
  std::vector<float> values(scales.rows * scales.cols, input_scale);
  for (int64_t row = 0; row < scales.rows; ++row) values[row * scales.cols] = scale;
  sink.write(scales, values.data());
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
