#include "backend/cuda/utility.h"

#include <cuda_fp8.h>

#include <algorithm>

#include "backend/cuda/launch.cuh"
#include "base/file.h"
#include "base/random.h"
#include "base/range.h"
#include "plan/progress.h"

namespace lockstep::cuda {
namespace {

constexpr int kBlackwell = 10;
constexpr int kThreads = 256;
constexpr int kReadsPerThread = 8;

__global__ void stamp_only(Stamp stamp) {
  let_next_kernel_start();
  enter_op(stamp);
}

template <class Word>
__global__ void copy_words(Word* to, const Word* from, int64_t words, Stamp stamp) {
  let_next_kernel_start();
  enter_op(stamp);
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < words) to[index] = from[index];
}

__global__ void copy_spans(const __grid_constant__ CopyList copies) {
  if ((threadIdx.x | blockIdx.x | blockIdx.y) == 0 && copies.step_target != nullptr) {
    *static_cast<volatile int32_t*>(copies.op_target) = kNoOp;
    *static_cast<volatile int64_t*>(copies.step_target) = copies.step;
  }
  const CopyList::Span& span = copies.spans[blockIdx.y];
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i * 16 < span.bytes;
       i += gridDim.x * kThreads) {
    static_cast<uint4*>(span.to)[i] = __ldcv(static_cast<const uint4*>(span.from) + i);
  }
  // The next kernels read the batch before they wait for anything.
  __threadfence();
}

template <class T>
__global__ void fill_rows(T* first, int64_t stride, int64_t cols, RandomValues values) {
  const int64_t row = blockIdx.x;
  for (int64_t col = threadIdx.x; col < cols; col += kThreads) {
    const float noise = random_weight(values.key, values.first + row * values.stride + col);
    // Not fused, so that the bits are those of the CPU backend.
    first[row * stride + col] = T(__fadd_rn(values.mean, __fmul_rn(values.deviation, noise)));
  }
}

// `stride` and `words` count words.
__global__ void fill_codes(uint32_t* first, int64_t stride, int64_t words, RandomValues values) {
  const int64_t row = blockIdx.x;
  const int64_t counter = (values.first + row * values.stride) / kCodesPerWord;
  for (int64_t word = threadIdx.x; word < words; word += kThreads) {
    first[row * stride + word] = random_codes(values.key, counter + word);
  }
}

__global__ void read_words(uint4* memory) {
  uint4* words = memory + int64_t{blockIdx.x} * kThreads * kReadsPerThread + threadIdx.x;
  uint32_t digest = 0;
#pragma unroll
  for (int i = 0; i < kReadsPerThread; ++i) {
    const uint4 word = __ldcs(words + i * kThreads);
    digest ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  // A store that almost never happens keeps the loads alive.
  if (digest == 0x9e3779b9U) words->x = 0;
}

void check_launch() {
  check(cudaGetLastError(), "cannot launch a kernel");
}

}  // namespace

int kernel_generation() {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, stamp_only);
  if (status == cudaErrorNoKernelImageForDevice) return 0;
  check(status, "cannot load kernels");
  if (environment("LOCKSTEP_PORTABLE_KERNELS") == "1") return kBlackwell;
  return attributes.ptxVersion / 10;
}

void stamp_op(const Context& context) {
  launch(context, stamp_only, {dim3(1), dim3(1)}, context.stamp);
}

void copy_in_chain(const Context& context, void* to, const void* from, int64_t bytes) {
  const auto copy = [&]<class Word>(Word* words) {
    const int64_t count = bytes / sizeof(Word);
    launch(context, copy_words<Word>, {dim3(ceil_div(count, kThreads)), dim3(kThreads)}, words,
           static_cast<const Word*>(from), count, context.stamp);
  };
  const uintptr_t bits =
      reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes;
  bits % sizeof(uint4) == 0 ? copy(static_cast<uint4*>(to)) : copy(static_cast<uint8_t*>(to));
}

void run_copies(cudaStream_t stream, const CopyList& copies) {
  constexpr int64_t kMostBlocks = 32;
  int64_t longest = 1;
  for (int i = 0; i < copies.count; ++i) longest = std::max(longest, copies.spans[i].bytes);
  const dim3 grid(std::min(kMostBlocks, ceil_div(longest, kThreads * 16)),
                  std::max(copies.count, 1));
  copy_spans<<<grid, kThreads, 0, stream>>>(copies);
  check_launch();
}

void fill_block(cudaStream_t stream, void* first, const Buffer& buffer, const Block& block,
                const RandomValues& values) {
  const auto fill = [&](auto* typed) {
    fill_rows<<<block.rows, kThreads, 0, stream>>>(typed, buffer.cols, block.cols, values);
  };
  if (buffer.format.is_four_bit()) {
    fill_codes<<<block.rows, kThreads, 0, stream>>>(static_cast<uint32_t*>(first),
                                                    buffer.cols / kCodesPerWord,
                                                    block.cols / kCodesPerWord, values);
  } else if (buffer.dtype == DType::kU8) {
    fill(static_cast<uint8_t*>(first));
  } else if (buffer.dtype == DType::kF32) {
    fill(static_cast<float*>(first));
  } else if (buffer.dtype == DType::kF8E4M3) {
    fill(static_cast<__nv_fp8_e4m3*>(first));
  } else {
    fill(static_cast<bf16*>(first));
  }
  check_launch();
}

void read_all(cudaStream_t stream, void* memory, int64_t bytes) {
  const int64_t blocks = bytes / (kThreads * kReadsPerThread * sizeof(uint4));
  read_words<<<blocks, kThreads, 0, stream>>>(static_cast<uint4*>(memory));
  check_launch();
}

}  // namespace lockstep::cuda
