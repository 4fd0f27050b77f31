#pragma once

#include <algorithm>

#include "backend/cuda/gemm/grouped.h"
#include "backend/cuda/prefetch.cuh"

namespace lockstep::cuda {

// Memory idles during the small kernels between two products. The later product is already on the
// GPU by then, so it pulls the weights that it will read first into L2.
struct Readahead {
  const std::byte* spans[2] = {};
  int bytes[2] = {};

  static Readahead of(const GroupedGemm& gemm) {
    constexpr int64_t kMostBytes = 20 << 20;  // What L2 keeps until it is read.
    constexpr int kMostRows = 512;  // With more, the kernels before use memory themselves.
    const auto size = [&](const Product& product) {
      return int64_t{product.n} * product.k * (gemm.gated() ? 2 : 1) *
             (product.format == Format::kBf16 ? 2 : 1);
    };
    if (std::max(gemm.dense_rows, gemm.tokens) > kMostRows) return {};
    if (gemm.max_tiles > 0 && !gemm.gated()) return {};  // The experts' second product has no wait.
    const int64_t dense = gemm.dense_rows > 0 ? std::min(size(gemm.dense), kMostBytes) : 0;
    // Experts are taken in order, and with so many choices the first ones are likely to get a row.
    const bool crowded = gemm.max_tiles > 0 && gemm.max_places >= gemm.experts;
    const int64_t routed =
        crowded ? std::min(gemm.experts * size(gemm.routed), kMostBytes - dense) : 0;
    return {{static_cast<const std::byte*>(gemm.dense.weights),
             static_cast<const std::byte*>(gemm.routed.weights)},
            {static_cast<int>(dense), static_cast<int>(routed)}};
  }

  // One thread of each block calls it before enter_op(), and another sets `entered` after that. A
  // burst would queue ahead of the loads of the kernels that still run, so it keeps memory's pace.
  __device__ void run(int& entered) const {
    constexpr int kPieceBytes = 4096;
    const int pace = gridDim.x * kPieceBytes / kMemoryBytesPerCycle;
    int64_t due = clock64();
#pragma unroll
    for (int span = 0; span < 2; ++span) {
#pragma unroll 1
      for (int at = blockIdx.x * kPieceBytes; at < bytes[span]; at += gridDim.x * kPieceBytes) {
        for (due += pace; atomicOr(&entered, 0) == 0 && clock64() < due;) __nanosleep(40);
        if (atomicOr(&entered, 0) != 0) return;
        prefetch(spans[span] + at, min(kPieceBytes, bytes[span] - at));
      }
    }
  }
};

}  // namespace lockstep::cuda
