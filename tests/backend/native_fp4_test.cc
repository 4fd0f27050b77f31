// NVFP4 products whose input is rounded to NVFP4 too. Where the GPU cannot run the library's
// kernel, a plain one stands in for it, and all else is what runs on Blackwell.
#include <cmath>

#include "backend/expert_cases.h"
#include "backend/plain_fp4_kernel.h"
#include "base/error.h"
#include "base/file.h"

namespace lockstep::test {
namespace {

std::string check_of(const cuda::Fp4Kernel* kernel) {
  alignas(4096) static Progress progress;
  return make_cuda_backend({.progress = &progress, .fp4_kernel = kernel})->check_native_fp4();
}

Platform with_native_fp4(Platform platform, int32_t multiprocessors = 0) {
  platform.native_fp4 = true;
  platform.multiprocessors = multiprocessors;
  if (!check_of(nullptr).empty()) platform.fp4_kernel = &kPlainFp4Kernel<>;
  return platform;
}

float rounded(float value, DType dtype) {
  uint16_t stored = 0;
  convert(&value, DType::kF32, &stored, dtype, 1);
  convert(&stored, dtype, &value, DType::kF32, 1);
  return value;
}

// The nearest, and of two the even one.
int nearest_code(double value) {
  int best = 0;
  for (int code = 1; code < 8; ++code) {
    const double gain =
        std::abs(e2m1_value(best) - std::abs(value)) - std::abs(e2m1_value(code) - std::abs(value));
    if (gain > 0 || (gain == 0 && code % 2 == 0)) best = code;
  }
  return best + (std::signbit(value) ? 8 : 0);
}

// ModelOpt's rule for the 16 values from `group` on.
float group_scale(const float* group, float input_scale) {
  float largest = 0;
  for (int i = 0; i < 16; ++i) largest = std::max(largest, std::abs(group[i]));
  return rounded(std::min(largest / (6 * input_scale), 448.0F), DType::kF8E4M3);
}

// Matrices as a checkpoint has them, one after another.
struct Fp4Weights {
  // Each tensor has so many rows, which 128 divides but for the last. They take the input scales in
  // turn, the last of which is so small that it clips.
  Fp4Weights(Bench& bench, const std::vector<int64_t>& tensors, int64_t cols,
             bool fp4_inputs = true,
             const std::vector<float>& input_scales = {0.0031F, 0.0079F, 0.0049F, 0.0017F,
                                                       0.0003F}) {
    WeightFormat format = kNvfp4;
    if (fp4_inputs) format.input_element = Element::kE2M1;
    id = bench.four_bit_matrix(std::reduce(tensors.begin(), tensors.end()), cols, format);
    Matrix& given = bench[bench.buffer(id).tensor_scales];
    for (int64_t first = 0, index = 0; const int64_t rows : tensors) {
      for (int64_t row = first / 128; row < ceil_div(first + rows, 128); ++row) {
        given[row][0] = given[first / 128][0];
        if (fp4_inputs) given[row][1] = input_scales[index % input_scales.size()];
      }
      first += rows;
      ++index;
    }
    tensor_scales = given;
    codes = bench[id];
    scales = bench[bench.buffer(id).scales];
    for (float& scale : scales.values) scale = rounded(scale, DType::kF8E4M3);
  }

  // Some rows times `in`, in bfloat16.
  std::vector<float> times(std::vector<float> in, Range rows, bool rounds_input) const {
    float input_scale = 0;
    for (int64_t row = rows.begin; rounds_input && row < rows.end; ++row) {
      input_scale = std::max(input_scale, tensor_scales[row / 128][1]);
    }
    for (size_t first = 0; rounds_input && first < in.size(); first += 16) {
      const double unit = double{group_scale(&in[first], input_scale)} * input_scale;
      for (float& value : std::span(in).subspan(first, 16)) {
        value = unit == 0 ? 0 : static_cast<float>(e2m1_value(nearest_code(value / unit)) * unit);
      }
    }
    std::vector<float> out;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      double sum = 0;
      for (int64_t col = 0; col < codes.cols; ++col) {
        sum += in[col] * e2m1_value(static_cast<int>(codes[row][col])) * scales[row][col / 16];
      }
      out.push_back(rounded(static_cast<float>(sum * tensor_scales[row / 128][0]), DType::kBF16));
    }
    return out;
  }

  BufferId id;
  Matrix codes;
  Matrix scales;
  Matrix tensor_scales;
};

struct Fp4Mlp {
  static constexpr int64_t kHidden = 384;
  static constexpr int64_t kWidth = 128;
  static constexpr float kLimit = 1.5F;

  Fp4Mlp(Bench& bench, int64_t count)
      : gate_up(bench, std::vector(2 * count, kWidth), kHidden),
        down(bench, std::vector(count, kHidden), kWidth) {}

  op::MlpWeights ids() const { return {gate_up.id, down.id, kLimit}; }

  void add_to(float* out, const float* in, int64_t expert, float weight, bool rounds) const {
    std::vector<float> sums =
        gate_up.times({in, in + kHidden}, {2 * expert * kWidth, 2 * (expert + 1) * kWidth}, rounds);
    for (int64_t i = 0; i < kWidth; ++i) {
      const float gate = std::min(sums[i], kLimit);
      const float up = std::clamp(sums[kWidth + i], -kLimit, kLimit);
      sums[i] = rounded(gate / (1 + std::exp(-gate)) * up, DType::kBF16);
    }
    sums.resize(kWidth);
    sums = down.times(sums, {expert * kHidden, (expert + 1) * kHidden}, rounds);
    for (int64_t i = 0; i < kHidden; ++i) out[i] += weight * sums[i];
  }

  Fp4Weights gate_up;
  Fp4Weights down;
};

Matrix bf16_input(Bench& bench, BufferId in) {
  for (float& value : bench[in].values) value = rounded(value, DType::kBF16);
  return bench[in];
}

// With a row more, which must still be poisoned. A decode step is captured and replayed.
Matrix run_step(Bench& bench, const Batch& batch, BufferId out) {
  bench.prepare(batch);
  bench.submit(batch, batch.shape_class == ShapeClass::kDecode);
  bench.collect();
  Matrix got =
      bench.read(out, std::min<int64_t>(batch.extents.tokens + 1, bench.buffer(out).capacity));
  for (int64_t i = batch.extents.tokens * got.cols; i < std::ssize(got.values); ++i) {
    EXPECT_TRUE(std::isnan(got.values[i]));
  }
  return got;
}

double relative_error(const float* got, const float* want, int64_t count) {
  double errors = 0;
  double squares = 0;
  for (int64_t i = 0; i < count; ++i) {
    errors += (got[i] - want[i]) * (got[i] - want[i]);
    squares += want[i] * want[i];
  }
  return std::sqrt(errors / squares);
}

// Rounding an input to FP4 changes a product by about a tenth, so each bound also shows whether
// that happened.
TEST_P(Cuda, Fp4InputsAreForManyRowsOfCheckpointsThatAskForThem) {
  constexpr int64_t kCols = 448;
  for (const bool asked : {true, false}) {
    Bench bench(with_native_fp4(GetParam()), "linear", {decodes(128), {{0, 127}}, {{0, 391}}});
    const Fp4Weights weights(bench, {256, 128, 80}, kCols, asked);
    const op::Linear linear{bench.input(kCols), weights.id, bench.output(464)};
    bench.add("linear", linear);
    const Matrix in = bf16_input(bench, linear.in);
    for (const Batch& batch : bench.batches()) {
      const Matrix got = run_step(bench, batch, linear.out);
      const bool rounds = asked && batch.extents.tokens >= 128 && !GetParam().deterministic;
      for (int64_t row = 0; row < batch.extents.tokens; ++row) {
        const std::vector<float> want = weights.times({in[row], in[row + 1]}, {0, 464}, rounds);
        ASSERT_LT(relative_error(got[row], want.data(), 464), 1.0 / 256)
            << "row " << row << " of " << batch.extents.tokens;
      }
    }
  }
}

// The rank holds experts 1 to 7, and none chooses the last. With three multiprocessors they are
// restored in three rounds. The last bit of a hidden value may tip it, or its group's scale, to the
// next step of FP4: that is rare, but large in its row.
TEST_P(Cuda, Fp4InputsOfExpertsAndOfTheSharedOne) {
  constexpr int64_t kHidden = Fp4Mlp::kHidden;
  Bench bench(with_native_fp4(GetParam(), 3), "experts", {decodes(460), {{0, 9}}, {{0, 140}}});
  const Fp4Mlp routed(bench, 7);
  const Fp4Mlp shared(bench, 1);
  const Choices choices = random_choices(bench, 2, {0, 7});
  const Matrix experts = bench[choices.experts];
  const Matrix weights = bench[choices.weights];
  const op::Experts op{bench.input(kHidden),
                       choices.experts,
                       choices.weights,
                       routed.ids(),
                       shared.ids(),
                       bench.output(kHidden),
                       1,
                       7};
  bench.add("experts", op);
  const Matrix in = bf16_input(bench, op.in);
  for (const Batch& batch : bench.batches()) {
    const int64_t rows = batch.extents.tokens;
    const Matrix got = run_step(bench, batch, op.out);
    Matrix want{kHidden, std::vector<float>(rows * kHidden)};
    const bool rounds = rows == 460 && !GetParam().deterministic;  // 140 are 40 for each expert.
    for (int64_t row = 0; row < rows; ++row) {
      shared.add_to(want[row], in[row], 0, 1, rounds);
      for (const int choice : {0, 1}) {
        const auto expert = static_cast<int64_t>(experts[row][choice]) - 1;
        if (expert < 0) continue;
        routed.add_to(want[row], in[row], expert, weights[row][choice], rounds);
      }
      ASSERT_LT(relative_error(got[row], want[row], kHidden), 0.15)
          << "row " << row << " of " << rows;
    }
    EXPECT_LT(relative_error(got[0], want[0], rows * kHidden), 0.02) << rows;
  }
}

// What the kernel is given, on the host.
struct SeenGroup {
  struct Operand {
    Operand(const cuda::Fp4Matrix& matrix, int64_t rows, int64_t k)
        : cols(k),
          codes(download(matrix.codes, rows * k / 2)),
          scales(download(matrix.scales, round_up(rows, 128) * k / 16)) {}

    int code(int64_t row, int64_t col) const {
      return codes[(row * cols + col) / 2] >> col % 2 * 4 & 15;
    }
    float scale(int64_t row, int64_t col) const {
      float value = 0;
      convert(&scales[documented_scale_place(row, col, cols)], DType::kF8E4M3, &value, DType::kF32,
              1);
      return value;
    }

    int64_t cols;
    std::vector<uint8_t> codes;
    std::vector<uint8_t> scales;
  };

  template <class T>
  static std::vector<T> download(const T* from, int64_t count) {
    std::vector<T> values(count);
    EXPECT_EQ(cudaMemcpy(values.data(), from, count * sizeof(T), cudaMemcpyDeviceToHost),
              cudaSuccess);
    return values;
  }

  static void record(const cuda::Fp4Launch& launch) {
    EXPECT_EQ(cudaStreamSynchronize(launch.stream), cudaSuccess);
    for (const cuda::Fp4Group& group : download(launch.groups, launch.count)) {
      if (group.rows == 0) continue;
      all.push_back({group, {group.in, group.rows, group.k}, {group.weights, group.n, group.k}});
    }
  }

  static std::vector<SeenGroup> all;

  cuda::Fp4Group group;
  Operand in;
  Operand weights;
};
std::vector<SeenGroup> SeenGroup::all;

void expect_rounded(const SeenGroup::Operand& got, const Matrix& in, int64_t rows,
                    float input_scale) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < in.cols; ++col) {
      const float scale = group_scale(in[row] + col / 16 * 16, input_scale);
      ASSERT_EQ(got.scale(row, col), scale) << row << ", " << col;
      if (scale == 0) continue;
      // The kernel multiplies by a reciprocal, so a tie is exact only under a power of two.
      const double exact = double{in[row][col]} / scale / input_scale;
      const double slack = std::exp2(std::ilogb(scale)) == scale ? 0 : 1e-6;
      ASSERT_TRUE(got.code(row, col) == nearest_code(exact * (1 - slack)) ||
                  got.code(row, col) == nearest_code(exact * (1 + slack)))
          << got.code(row, col) << " for " << exact << " at " << row << ", " << col;
    }
  }
}

TEST_P(Cuda, TheFp4KernelGetsPublishedWeightsAndRoundedInputs) {
  constexpr int64_t kCols = 320;
  constexpr int32_t kRows = 261;
  constexpr float kInputScale = 1.0F / 128;
  constexpr cuda::Fp4Kernel kRecorder{.multiply = SeenGroup::record};
  Platform platform = GetParam();
  platform.native_fp4 = true;
  platform.fp4_kernel = &kRecorder;
  Bench bench(platform, "operands", {{{0, kRows + 1}}});
  const std::vector<int64_t> tensors = {384, 128, 48};
  const Fp4Weights weights(bench, tensors, kCols, true,
                           {kInputScale / 3, kInputScale, kInputScale / 2});
  const op::Linear linear{bench.input(kCols), weights.id, bench.output(560)};
  bench.add("linear", linear);
  // Rows range from what the least scale loses to what the greatest clips. The first has every tie.
  Matrix& given = bench[linear.in];
  for (int64_t i = 0; i < kRows * kCols; ++i)
    given.values[i] *= std::exp2(static_cast<float>(i / kCols % 26) - 18);
  std::ranges::copy(
      std::array{6.F, 0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.F, -0.25F, -0.75F, -2.5F, -5.F},
      given[0]);
  std::fill(given[1], given[2], 0);
  given[kRows][40] = NAN;
  const Matrix in = bf16_input(bench, linear.in);
  SeenGroup::all.clear();
  run_step(bench, bench.batches()[0], linear.out);

  ASSERT_EQ(SeenGroup::all.size(), GetParam().deterministic ? 0 : tensors.size());
  for (int64_t first = 0, index = 0; const auto& [group, seen_in, seen] : SeenGroup::all) {
    EXPECT_EQ(std::tuple(group.rows, group.n, group.k, group.out_stride),
              std::tuple(kRows + 1, tensors[index++], kCols, 560));
    EXPECT_EQ(group.out, static_cast<uint16_t*>(bench.backend().address(linear.out)) + first);
    EXPECT_EQ(group.factor, weights.tensor_scales[first / 128][0] * kInputScale);
    for (int64_t i = 0; i < group.n * kCols; ++i) {
      const auto [row, col] = std::div(i, kCols);
      ASSERT_EQ(seen.code(row, col), weights.codes[first + row][col]) << row << ", " << col;
      ASSERT_EQ(seen.scale(row, col), weights.scales[first + row][col / 16]) << row << ", " << col;
    }
    expect_rounded(seen_in, in, kRows, kInputScale);
    EXPECT_TRUE(std::isnan(seen_in.scale(kRows, 40)));
    first += group.n;
  }
}

TEST_P(Cuda, TheCheckPassesOnlyARightFp4Kernel) {
  const auto expect_refusal = [](const cuda::Fp4Kernel& kernel, const char* cause) {
    const std::string obstacle = check_of(&kernel);
    EXPECT_NE(obstacle.find(cause), std::string::npos) << obstacle;
  };
  if (environment("LOCKSTEP_PORTABLE_KERNELS") == "1") {
    return expect_refusal(kPlainFp4Kernel<>, "LOCKSTEP_PORTABLE_KERNELS is set");
  }
  using enum Fp4Flaw;
  EXPECT_EQ(check_of(&kPlainFp4Kernel<>), "");
  for (const cuda::Fp4Kernel& wrong :
       {kPlainFp4Kernel<kSwapsWeightNibbles>, kPlainFp4Kernel<kReadsScalesByRow>,
        kPlainFp4Kernel<kTakesFirstFactor>, kPlainFp4Kernel<kSkipsLastRow>,
        kPlainFp4Kernel<kSkipsLastColumnsOfK>}) {
    expect_refusal(wrong, "where the portable kernel gives");
  }
  expect_refusal({.obstacle = [] { return "it is absent"; }}, "it is absent");
  expect_refusal({kPlainFp4Kernel<>.obstacle,
                  [](const cuda::Fp4Launch&) { fail(ErrorKind::kSystem, "no launch"); }},
                 "fails its check: no launch");

  // The library's kernel may be out of reach, but it must not be wrong.
  int major = 0;
  ASSERT_EQ(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0), cudaSuccess);
  const std::string obstacle = check_of(nullptr);
  EXPECT_EQ(obstacle.find("fails its check"), std::string::npos) << obstacle;
  EXPECT_TRUE(major == 10 || (!obstacle.empty() && cuda::library_fp4_kernel().obstacle()));
}

}  // namespace
}  // namespace lockstep::test
