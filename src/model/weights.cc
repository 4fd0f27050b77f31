#include "model/weights.h"

#include <cmath>
#include <utility>

#include "base/wire.h"
#include "model/block_scales.h"
#include "model/expert_ids.h"
#include "model/parallel.h"

namespace lockstep {
namespace {

// Dummy FP8 values then reach 222, in the upper part of the format's range as real ones do.
constexpr float kDummyFp8Deviation = 128;
// Those of random_codes().
constexpr float kDummyE2M1Deviation = 2.93F;
constexpr float kDummyInt4Deviation = 4.18F;
constexpr float kDummyInputScale = 1.0F / 32;  // FP4 activations then reach 84.

// Fills the companions of a quantised slice with constants that give it its deviation, and returns
// the deviation of its elements.
float fill_dummy_scales(const Program& program, const WeightSlice& slice, WeightSink& sink) {
  const WeightFormat& format = program[slice.to.buffer].format;
  const float deviation = format.element == Element::kE4M3   ? kDummyFp8Deviation
                          : format.element == Element::kE2M1 ? kDummyE2M1Deviation
                                                             : kDummyInt4Deviation;
  float scale = slice.deviation / deviation;
  if (format.tensor_scale_rows > 0) {
    write_tensor_scales(program, slice.to, std::exchange(scale, 1), kDummyInputScale, sink);
  }
  if (format.scale_type == ScaleType::kE8M0) scale = 127 + std::round(std::log2(scale));
  sink.fill_random(scales_of(program, slice.to), {.mean = scale});
  if (format.has_zero_points) {
    sink.fill_random(zero_points_of(program, slice.to), {.mean = kInt4Middle});
  }
  return deviation;
}

WeightSlice slice_of_expert(const ExpertSlices& slices, int64_t index) {
  WeightSlice slice = slices.first;
  const int64_t expert = slices.experts[index];
  if (slices.tensor_stride == 0) {
    slice.tensor.replace(slice.tensor.find("{}"), 2, std::to_string(expert));
  }
  slice.rows.begin += expert * slices.tensor_stride;
  slice.rows.end += expert * slices.tensor_stride;
  slice.to.first_row += index * slices.buffer_stride;
  return slice;
}

}  // namespace

std::vector<WeightSlice> WeightTable::slices() const {
  std::vector<WeightSlice> all = plain;
  for (const ExpertSlices& family : of_experts) {
    for (int64_t index = 0; index < std::ssize(family.experts); ++index) {
      all.push_back(slice_of_expert(family, index));
    }
  }
  return all;
}

void WeightTable::write_computed(WeightSink& sink) const {
  for (const ComputedWeight& weight : computed) {
    sink.write({weight.buffer, 0, 1, std::ssize(weight.values)}, weight.values.data());
  }
  for (int64_t row = 0; row < std::ssize(replicas.rows); ++row) {
    sink.write({replicas.buffer, row, 1, std::ssize(replicas.rows[row])},
               replicas.rows[row].data());
  }
}

int64_t bytes_of(const Program& program, const Block& block) {
  return block.rows * program[block.buffer].bytes_of(block.cols);
}

void begin_loading(const Program& program, const std::vector<WeightSlice>& slices,
                   Progress& progress) {
  int64_t total = 0;
  for (const WeightSlice& slice : slices) total += bytes_of(program, slice.to);
  progress.bytes_loaded = 0;
  progress.bytes_to_load = total;
}

void load_dummy_weights(const Program& program, const WeightTable& table, WeightSink& sink,
                        Progress& progress) {
  const std::vector<WeightSlice> slices = table.slices();
  begin_loading(program, slices, progress);
  table.write_computed(sink);
  for (const ExpertIdTable& ids : table.expert_ids)
    sink.write(ids.to, dummy_expert_ids(ids).data());
  run_in_parallel(slices.size(), kLoaderThreads, [&](size_t item, int /*thread*/) {
    const WeightSlice& slice = slices[item];
    const int64_t stride = slice.shape.back();
    const bool scaled = program[slice.to.buffer].scales.valid();
    const float deviation = scaled ? fill_dummy_scales(program, slice, sink) : slice.deviation;
    sink.fill_random(slice.to, {.key = hash_bytes(slice.tensor),
                                .first = slice.rows.begin * stride + slice.cols.begin,
                                .stride = stride,
                                .mean = slice.mean,
                                .deviation = deviation});
    progress.bytes_loaded += bytes_of(program, slice.to);
  });
}

}  // namespace lockstep
