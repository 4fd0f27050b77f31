#include "backend/plain_fp4_kernel.h"

namespace lockstep::test {
namespace {

__device__ float e4m3_value(int bits) {
  if (bits >= 0x7f) return NAN;  // The tensor cores' scales have no sign.
  return bits < 8 ? bits / 512.0F : (8 + bits % 8) * (1 << bits / 8) / 1024.0F;
}

// NaN unless the group keeps to what Fp4Group promises.
__device__ float sum_of(const cuda::Fp4Group& group, int row, int col, Fp4Flaw flaw) {
  const auto aligned = [](const auto*... each) {
    return ((reinterpret_cast<uintptr_t>(each) % 16 == 0) && ...);
  };
  if (group.k % 64 != 0 || (group.n | group.out_stride) % 16 != 0 ||
      !aligned(group.in.codes, group.in.scales, group.weights.codes, group.weights.scales,
               group.out)) {
    return NAN;
  }
  const auto scale = [&](const cuda::Fp4Matrix& matrix, int64_t of_row, int first) {
    return e4m3_value(matrix.scales[flaw == Fp4Flaw::kReadsScalesByRow
                                        ? (of_row * group.k + first) / 16
                                        : documented_scale_place(of_row, first, group.k)]);
  };
  const auto codes = [&](const cuda::Fp4Matrix& matrix, int64_t of_row, int first) {
    return *reinterpret_cast<const uint64_t*>(matrix.codes + (of_row * group.k + first) / 2);
  };
  const int swap = flaw == Fp4Flaw::kSwapsWeightNibbles ? 1 : 0;
  const int end = flaw == Fp4Flaw::kSkipsLastColumnsOfK ? group.k / 256 * 256 : group.k;
  float sum = 0;
  for (int first = 0; first < end; first += 16) {
    const uint64_t in = codes(group.in, row, first);
    const uint64_t weights = codes(group.weights, col, first);
    float part = 0;
    for (int i = 0; i < 16; ++i) {
      part += e2m1_value(in >> 4 * i & 15) * e2m1_value(weights >> 4 * (i ^ swap) & 15);
    }
    sum += part * scale(group.in, row, first) * scale(group.weights, col, first);
  }
  return sum;
}

__global__ void multiply_groups(const cuda::Fp4Group* groups, Fp4Flaw flaw) {
  const cuda::Fp4Group group = groups[blockIdx.y];
  const float factor = groups[flaw == Fp4Flaw::kTakesFirstFactor ? 0 : blockIdx.y].factor;
  const int rows = group.rows - (flaw == Fp4Flaw::kSkipsLastRow && group.rows % 128 == 2 ? 1 : 0);
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < rows * group.n;
       i += gridDim.x * blockDim.x) {
    const float value = factor * sum_of(group, i / group.n, i % group.n, flaw);
    const uint32_t bits = __float_as_uint(value);
    group.out[i / group.n * group.out_stride + i % group.n] =
        isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

}  // namespace

void multiply_plainly(const cuda::Fp4Launch& launch, Fp4Flaw flaw) {
  multiply_groups<<<dim3(256, launch.count), 256, 0, launch.stream>>>(launch.groups, flaw);
}

}  // namespace lockstep::test
