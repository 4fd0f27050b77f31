#pragma once

#include <algorithm>

#include "backend/cuda/gemm/grouped.h"
#include "backend/cuda/hopper.cuh"
#include "backend/cuda/prefetch.cuh"

namespace lockstep::cuda {

// Memory idles during the small kernels between two products. The later product is already on the
// GPU by then, so it pulls weights that it will read into L2.
class Readahead {
 public:
  // Those that it reads first.
  static Readahead of(const GroupedGemm& gemm) {
    const auto size = [&](const Product& product) {
      return int64_t{product.n} * product.k * (gemm.gated() ? 2 : 1) *
             (product.format == Format::kBf16 ? 2 : 1);
    };
    if (!waits(gemm)) return {};
    const int64_t dense = gemm.dense_rows > 0 ? std::min(size(gemm.dense), kMostBytes) : 0;
    const int64_t routed =
        is_crowded(gemm) ? std::min(gemm.experts * size(gemm.routed), kMostBytes - dense) : 0;
    Readahead readahead;
    readahead.spans_[0] = {gemm.dense.weights, static_cast<int>(dense)};
    readahead.spans_[1] = {gemm.routed.weights, static_cast<int>(routed)};
    return readahead;
  }

  // The first columns of every band of four-bit experts. Their kernel can hardly outrun memory, so
  // it gains only from bytes that are spread over all of its work.
  static Readahead of_bands(const GroupedGemm& gemm) {
    constexpr int kPieceBytes = 2048;
    const int64_t bands = int64_t{gemm.experts} * 2 * gemm.routed.n / kBandRows;
    const int band_bytes = gemm.routed.k / 2 * kBandRows;
    if (!waits(gemm) || !is_crowded(gemm) || band_bytes < 2 * kPieceBytes) return {};
    Readahead readahead;
    readahead.piece_bytes_ = (bands * 2 * kPieceBytes <= kMostBytes ? 2 : 1) * kPieceBytes;
    readahead.stride_ = band_bytes;
    // Or the bytes that stream by meanwhile would push them out.
    readahead.reuse_ = L2Hint::kNormal;
    readahead.spans_[0] = {gemm.routed.weights,
                           static_cast<int>(std::min(bands * readahead.piece_bytes_, kMostBytes))};
    return readahead;
  }

  // One thread of each block calls it before enter_op(). Another sets `stop` once the block's own
  // requests keep memory busy. A burst would queue ahead of the loads of the kernels that still
  // run, so it keeps memory's pace.
  __device__ void run(int& stop) const {
    const int pace = gridDim.x * piece_bytes_ / kMemoryBytesPerCycle;
    int64_t due = clock64();
#pragma unroll
    for (const Span& span : spans_) {
#pragma unroll 1
      for (int piece = blockIdx.x; piece * piece_bytes_ < span.bytes; piece += gridDim.x) {
        for (due += pace; atomicOr(&stop, 0) == 0 && clock64() < due;) __nanosleep(40);
        if (atomicOr(&stop, 0) != 0) return;
        prefetch(static_cast<const std::byte*>(span.first) + int64_t{piece} * stride_,
                 min(piece_bytes_, span.bytes - piece * piece_bytes_), reuse_);
      }
    }
  }

  // The same for a whole warp, through the block's barrier 1. After a mere __syncwarp(), and unless
  // the warps then trade registers, ptxas takes the rest of the kernel for divergent. Every wgmma
  // and copy would wait for its operands to be moved into uniform registers.
  __device__ void run_in_warp(int& stop) const {
    if (lane() == 0) run(stop);
    sync_threads(1, kWarpSize);
  }

 private:
  static constexpr int64_t kMostBytes = 20 << 20;  // What L2 keeps until it is read.

  struct Span {
    const void* first = nullptr;
    int bytes = 0;  // Of all its pieces.
  };

  static bool waits(const GroupedGemm& gemm) {
    constexpr int kMostRows = 512;  // With more, the kernels before use memory themselves.
    const bool second = gemm.max_tiles > 0 && !gemm.gated();  // Of the experts' products.
    return !second && std::max(gemm.dense_rows, gemm.tokens) <= kMostRows;
  }

  // Whether an expert is likely to get a row.
  static bool is_crowded(const GroupedGemm& gemm) { return gemm.mean_rows > 0; }

  Span spans_[2];
  int piece_bytes_ = 4096;
  int stride_ = piece_bytes_;  // From one piece to the next.
  L2Hint reuse_ = L2Hint::kEvictFirst;
};

}  // namespace lockstep::cuda
