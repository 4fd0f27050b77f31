#include "backend/cuda/gemm/blackwell/check.h"

#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "backend/cuda/gemm/blackwell/native.h"
#include "backend/cuda/handles.h"
#include "base/error.h"
#include "base/file.h"
#include "base/random.h"

namespace lockstep::cuda {
namespace {

constexpr const char* kPortableVariable = "LOCKSTEP_PORTABLE_KERNELS";

// A gated product of experts whose input NVFP4 holds exactly, so both kernels must agree closely.
// Its sizes leave partial tiles on every side, empty groups, and more tiles than multiprocessors.
class Fp4Trial {
 public:
  Fp4Trial(const Gpu& gpu, cudaStream_t stream) : gpu_(gpu), stream_(stream) {
    // Random bits are valid weights in any layout. The scales run from 1 to 3.75.
    std::vector<uint64_t> codes(kWeightRows * kCols / 16);
    for (size_t i = 0; i < codes.size(); ++i) codes[i] = random_bits(1, i);
    std::vector<uint8_t> scales(kWeightRows * kCols / kNvfp4.block_cols);
    for (size_t i = 0; i < scales.size(); ++i) scales[i] = 0x38 + random_bits(2, i) % 16;
    std::vector<float> tensor_scales;
    for (int row = 0; row < kWeightRows; row += kFp4TileRows) {
      const int tensor = row / kWidth;
      tensor_scales.push_back(static_cast<float>(3 + tensor) / 4096);
      tensor_scales.push_back(tensor / 2 % 2 == 0 ? 1.0F / 64 : 1.0F / 16);
    }
    product_ = {.in = upload(exact_inputs()),
                .weights = upload(codes),
                .n = kWidth,
                .k = kCols,
                .format = Format::kNvfp4,
                .scales = {upload(tensor_scales), 2, std::countr_zero<uint32_t>(kFp4TileRows)},
                .groups = {.values = upload(scales), .band_shift = band_shift_of(kWeightRows)}};
  }

  // Without a kernel, it takes the portable one.
  std::vector<float> multiply(const Fp4Kernel* kernel) {
    const int tile_rows = kernel != nullptr ? kNativeFp4TileRows : kStreamingTileRows;
    std::vector<uint16_t> out(size_t{kRows} * kWidth, 0xffff);  // NaN
    GroupedGemm gemm = grouped(tile_rows);
    gemm.routed.out = upload(out);
    const Program program;
    const Limits limits;
    const Batch batch;
    Context context{.program = program,
                    .limits = limits,
                    .batch = batch,
                    .stream = stream_,
                    .multiprocessors = gpu_.multiprocessors,
                    .generation = gpu_.generation,
                    .stamp = {.began = upload(std::vector<unsigned long long>(1))}};
    if (kernel != nullptr) {
      const int64_t bytes = Fp4Scratch({kRows, gemm.max_tiles, 2 * kWidth, kCols, true}).end;
      context.native_fp4 = {kernel, std::span(allocate(bytes), bytes)};
      context.workspace.memory = allocate(Workspace::kBytes);
    }
    run_grouped(context, gemm, tile_rows);
    copy(out.data(), gemm.routed.out, out.size() * sizeof(uint16_t));
    std::vector<float> values(out.size());
    convert(out.data(), DType::kBF16, values.data(), DType::kF32, std::ssize(out));
    return values;
  }

  static constexpr int kWidth = 1920;

 private:
  static constexpr int kCols = 1344;
  static constexpr std::array kExpertRows = {1, 0, 130, 600, 77, 512};
  static constexpr int kRows = std::accumulate(kExpertRows.begin(), kExpertRows.end(), 0);
  static constexpr int kWeightRows = kExpertRows.size() * 2 * kWidth;

  // Each group is codes times a power of two, and begins with the largest code.
  static std::vector<uint16_t> exact_inputs() {
    std::vector<float> values(size_t{kRows} * kCols);
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t group = i / kNvfp4.block_cols;
      const float code = i % kNvfp4.block_cols == 0 ? 6 : kE2M1Values[random_bits(3, i) % 16];
      values[i] = code / static_cast<float>(1 << random_bits(4, group) % 3);
    }
    std::vector<uint16_t> halves(values.size());
    convert(values.data(), DType::kF32, halves.data(), DType::kBF16, std::ssize(values));
    return halves;
  }

  GroupedGemm grouped(int tile_rows) {
    std::vector<Tile> tiles;
    for (int expert = 0, first = 0; const int rows : kExpertRows) {
      const auto siblings = static_cast<int>(ceil_div(rows, tile_rows)) - 1;
      for (int done = 0; done < rows; done += tile_rows) {
        tiles.push_back({expert, first + done, std::min(tile_rows, rows - done), siblings});
      }
      ++expert;
      first += rows;
    }
    const auto used = static_cast<int32_t>(tiles.size());
    tiles.emplace_back();
    return {.epilogue = Epilogue::kGated,
            .routed = product_,
            .experts = kExpertRows.size(),
            .tiles = upload(tiles),
            .max_tiles = used + 1,
            .used_tiles = upload(std::vector{used}),
            .tokens = kRows,
            .top_k = 1,
            .max_places = kRows};
  }

  // It begins as NaN, so that what a kernel leaves out shows.
  std::byte* allocate(int64_t bytes) {
    std::byte* memory =
        memory_.emplace_back(allocate_device(bytes, "the check of FP4 products")).get();
    check(cudaMemsetAsync(memory, 0xff, bytes, stream_), "cannot clear GPU memory");
    return memory;
  }

  void copy(void* to, const void* from, size_t bytes) const {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "the GPU failed");
    check(cudaStreamSynchronize(stream_), "the GPU failed");
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    std::byte* memory = allocate(values.size() * sizeof(T));
    copy(memory, values.data(), values.size() * sizeof(T));
    return reinterpret_cast<T*>(memory);
  }

  const Gpu& gpu_;
  cudaStream_t stream_;
  std::vector<DeviceMemory> memory_;
  Product product_;
};

// The native product rounds its sums to bfloat16 before the gate, and both round the result: a few
// parts in 256 together.
std::string first_difference(const std::vector<float>& native, const std::vector<float>& portable) {
  const double squares =
      std::inner_product(portable.begin(), portable.end(), portable.begin(), 0.0);
  const double typical = std::sqrt(squares / static_cast<double>(portable.size()));
  for (size_t i = 0; i < portable.size(); ++i) {
    if (std::abs(native[i] - portable[i]) < (std::abs(portable[i]) + typical) / 32) continue;
    return fmt::format(
        "the FP4 kernel fails its check: it gives {} where the portable kernel gives {}, in row {} "
        "and column {}",
        native[i], portable[i], i / Fp4Trial::kWidth, i % Fp4Trial::kWidth);
  }
  return {};
}

}  // namespace

std::string check_fp4_kernel(const Fp4Kernel& kernel, const Gpu& gpu, cudaStream_t stream) {
  if (environment(kPortableVariable) == "1") return fmt::format("{} is set", kPortableVariable);
  if (&kernel == &library_fp4_kernel() && gpu.generation <= kHopper) {
    return "only Blackwell has FP4 tensor cores, in a build for it";
  }
  if (const char* obstacle = kernel.obstacle()) return obstacle;
  try {
    Fp4Trial trial(gpu, stream);
    const std::vector<float> portable = trial.multiply(nullptr);
    return first_difference(trial.multiply(&kernel), portable);
  } catch (const Error& error) {
    cudaGetLastError();
    if (!has_faulted(stream))
      return fmt::format("the FP4 kernel fails its check: {}", error.what());
    fail(ErrorKind::kSystem,
         "the check of the FP4 kernel has faulted ({}): set {}=1 to start without that kernel",
         error.what(), kPortableVariable);
  }
}

}  // namespace lockstep::cuda
