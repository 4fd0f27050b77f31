#pragma once

#include "backend/cuda/gemm/four_bit/codes.cuh"
#include "backend/cuda/gemm/wgmma.cuh"

// The product of 32 rows of four-bit weights and up to 8 rows of input, with mma.sync. A warp takes
// a span at a time. Lane i of a quad has run i of both operands, which permutes k alike in both.
namespace lockstep::cuda::four_bit {

inline constexpr int kMostSlabWarps = 16;
inline constexpr int kSlabRows = 2 * kBandRows;

// Sum i is for weight row i / 2 * 8 + lane / 4, and input row lane % 4 * 2 + i % 2.
using SpanSums = float[kSlabRows / 4];

// A warp's input for its next two spans, in shared memory. While memory is busy, even a load from
// L2 takes about as long as a span.
class SpanInputs {
 public:
  static constexpr int bytes(int most_rows) { return 2 * most_rows * kRowBytes; }

  __device__ SpanInputs(std::byte* memory, int most_rows)
      : memory_(memory), slot_bytes_(most_rows * kRowBytes) {}

  // Quad i names input row i in `source`. There may be no `rows`.
  __device__ void request(int slot, const Product& product, int rows, int source, int span) const {
    constexpr int kPieces = kSpanCols / 8;
    const int col = span * kSpanCols + lane() % kPieces * 8;
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < rows; first += kWarpSize / kPieces) {
      const int row = first + lane() / kPieces;
      const int64_t from = __shfl_sync(kWholeWarp, source, 4 * row);
      if (row >= rows) continue;
      copy_async(shared_address(row_of(slot, row)) + lane() % kPieces * sizeof(uint4),
                 static_cast<const bf16*>(product.in) + from * product.k + col, col < product.k);
    }
    commit_copies();
  }

  // This lane's run, once all requests but the last are in. Quads past the last row repeat it.
  __device__ const uint4* take(int slot, int rows) const {
    wait_for_copies<1>();
    __syncwarp();
    return row_of(slot, min(lane() / 4, rows - 1)) + lane() % 4 * kWordPairs;
  }

 private:
  static constexpr int kRowBytes = kSpanCols * sizeof(bf16) + 16;

  __device__ uint4* row_of(int slot, int row) const {
    return reinterpret_cast<uint4*>(memory_ + slot * slot_bytes_ + row * kRowBytes);
  }

  std::byte* memory_;
  int slot_bytes_;
};

// Two bands of weight rows, of which the first `rows` each exist.
struct BandPair {
  int first_rows[2];
  int rows[2];
};

// Some consecutive spans of two bands in shared memory: the codes of each band, then its scales and
// any zero points, all laid out as in a matrix.
template <class Codes>
class Slab {
 public:
  static constexpr int bytes(int spans) {
    return 2 * spans * kSpanValues * (sizeof(uint4) + kGroupBytes);
  }

  __device__ Slab(std::byte* memory, int spans) : memory_(memory), values_(spans * kSpanValues) {}

  // A whole warp calls it, and arrives at `full` once. Spans past the end of k stay as they are.
  __device__ void request(const Product& product, const BandPair& bands, int first_span,
                          Barrier& full) const {
    const int first_run = first_span * kSpanRuns;
    const int runs = min(values_ / kBandRows, product.k / kRunCols - first_run);
    const bool banded = product.groups.band_shift > 0 &&
                        (bands.first_rows[0] | bands.first_rows[1]) % kBandRows == 0;
    if (banded) return copy_bands(product, bands, first_run, runs, full);
    gather_rows(product, bands, first_run, runs);
    arrive_after_lanes(full);
  }

  // Adds one of its spans, where the slab begins at `first_span`. `input` is from SpanInputs. The
  // sums lack Codes::row_factor().
  __device__ void multiply(const Product& product, int first_span, int span, const uint4* input,
                           SpanSums& sums) const {
    alignas(16) uint32_t pairs[kWordPairs][kRunWords];
#pragma unroll
    for (int pair = 0; pair < kWordPairs; ++pair)
      reinterpret_cast<uint4&>(pairs[pair]) = input[pair];
    const int run = span * kSpanRuns + lane() % 4;
    const int group = run >> product.groups.run_shift;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      alignas(16) uint32_t words[2][kRunWords];
      uint32_t prepared[2];
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int row = 8 * lower + lane() / 4;
        reinterpret_cast<uint4&>(words[lower]) = codes(half)[place_in_band(row, run)];
        RunScales own{scales(half)[group * kBandRows + row]};
        if (kHasZeroPoints<Codes>) own.zero_point = zero_points(half)[group * kBandRows + row];
        prepared[lower] =
            (first_span * kSpanRuns + run) * kRunCols < product.k ? Codes::prepare(own) : 0;
      }
#pragma unroll
      for (int step = 0; step < 2 * kWordPairs; ++step) {
        const int word = step / kWordPairs * 2;
        const int pair = step % kWordPairs;
        const auto widen = [&](int lower, int next) {
          return Codes::widen(words[lower][word + next], pair, prepared[lower]);
        };
        mma_16x8x16(reinterpret_cast<float (&)[4]>(sums[4 * half]),
                    {widen(0, 0), widen(1, 0), widen(0, 1), widen(1, 1)}, pairs[pair][word],
                    pairs[pair][word + 1]);
      }
    }
  }

 private:
  using Scale = Codes::Scale;

  static constexpr int kSpanValues = kSpanRuns * kBandRows;
  static constexpr int kGroupBytes = sizeof(Scale) + kHasZeroPoints<Codes>;

  static __device__ int place_in_band(int row, int run) {
    return run * kBandRows + (row ^ run % 4 * 2);
  }

  __device__ uint4* codes(int half) const {
    return reinterpret_cast<uint4*>(memory_) + half * values_;
  }
  __device__ Scale* scales(int half) const {
    return reinterpret_cast<Scale*>(codes(2)) + half * values_;
  }
  __device__ uint8_t* zero_points(int half) const {
    return reinterpret_cast<uint8_t*>(scales(2)) + half * values_;
  }

  static __device__ void arrive_after_lanes(Barrier& full) {
    full.await_copies();
    __syncwarp();
    if (lane() == 0) full.arrive();
  }

  __device__ void copy_bands(const Product& product, const BandPair& bands, int first_run, int runs,
                             Barrier& full) const {
    const int groups = runs >> product.groups.run_shift;
    const auto copy = [&]<class Value>(Value* to, const void* all, uint32_t first, int count) {
      const Value* from = static_cast<const Value*>(all) + first;
      const int bytes = count * kBandRows * sizeof(Value);
#if __CUDA_ARCH__ >= 900
      copy_bytes(shared_address(to), from, bytes, full, L2Hint::kEvictFirst);
#else
      for (int at = lane() * 16; at < bytes; at += kWarpSize * 16) {
        copy_async(shared_address(to) + at, from + at / sizeof(Value));
      }
#endif
    };
#if __CUDA_ARCH__ >= 900
    if (!elect_one()) return;
    full.arrive_expecting(2 * kBandRows * (runs * sizeof(uint4) + groups * kGroupBytes));
#endif
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = bands.first_rows[half];
      const uint32_t group = row * product.groups.row_groups(product.k) +
                             (first_run >> product.groups.run_shift) * kBandRows;
      copy(codes(half), product.weights, row * (product.k / kRunCols) + first_run * kBandRows,
           runs);
      copy(scales(half), product.groups.values, group, groups);
      if (kHasZeroPoints<Codes>) copy(zero_points(half), product.groups.zero_points, group, groups);
    }
#if __CUDA_ARCH__ < 900
    arrive_after_lanes(full);
#endif
  }

  // For any rows, slowly. A lane takes one.
  __device__ void gather_rows(const Product& product, const BandPair& bands, int first_run,
                              int runs) const {
    const GroupScales& groups = product.groups;
    const int half = lane() / kBandRows;
    const int own = lane() % kBandRows;
    const int rows = half == 0 ? bands.rows[0] : bands.rows[1];
    const int row =
        (half == 0 ? bands.first_rows[0] : bands.first_rows[1]) + (own < rows ? own : 0);
#pragma unroll 2
    for (int run = 0; run < runs; ++run) {
      copy_async(shared_address(codes(half) + place_in_band(own, run)),
                 static_cast<const uint4*>(product.weights) +
                     place_of_run(row, first_run + run, product.k / kRunCols, groups.band_shift));
      const uint32_t from = groups.place(row, first_run + run, product.k);
      const int to = (run >> groups.run_shift) * kBandRows + own;
      scales(half)[to] = __ldg(static_cast<const Scale*>(groups.values) + from);
      if (kHasZeroPoints<Codes>) zero_points(half)[to] = __ldg(groups.zero_points + from);
    }
  }

  std::byte* memory_;
  int values_;  // The runs of one band that it has room for, times their rows.
};

}  // namespace lockstep::cuda::four_bit
