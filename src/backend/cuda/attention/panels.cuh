#pragma once

#include <type_traits>

#include "backend/cuda/attention/fp8.cuh"

// How attention kernels lay tiles out in shared memory, copy them there and read them back.
namespace lockstep::cuda {

inline constexpr int kPanelCols = 64;

inline constexpr int kWarpRows = 8;

// How kThreads consecutive threads share out kRows rows of Values: the warps take kWarpRows each in
// turn, and a lane 16 bytes of every panel. Each calls visit(row, down, col) for its rows
// `row + down`, where `down` is a constant.
template <class Value, int kThreads, int kRows, class Visit>
__device__ void for_own_rows(Visit visit) {
  constexpr int kAcross = kPanelCols * sizeof(Value) / 16;
  constexpr int kRowsAtOnce = kThreads / kWarpSize * kWarpRows;
  static_assert(kRows % kRowsAtOnce == 0 || kRows < kRowsAtOnce);
  const int row =
      threadIdx.x % kThreads / kWarpSize * kWarpRows + threadIdx.x % kWarpSize / kAcross;
  if (kRows < kRowsAtOnce && row >= kRows) return;
#pragma unroll
  for (int turn = 0; turn < kRows; turn += kRowsAtOnce) {
#pragma unroll
    for (int down = turn; down < turn + kWarpRows; down += kWarpSize / kAcross) {
      visit(row, down, threadIdx.x % kAcross * (kPanelCols / kAcross));
    }
  }
}

// kThreads threads start copying kCols columns of kRows rows, which begin at line_of(row), into a
// tile of panels. Those from `valid_rows` on are not read and become zero.
template <int kCols, int kThreads, int kRows, class Tile, class LineOf>
__device__ void gather_rows(Tile tile, LineOf line_of, int valid_rows) {
  static_assert(kCols % kPanelCols == 0);
  using Value = std::remove_pointer_t<decltype(line_of(0))>;
  for_own_rows<Value, kThreads, kRows>([&](int row, int down, int col) {
    const Value* line = line_of(row + down) + col;
    // For long rows the compiler would work out each address anew, instead of using an offset.
    if constexpr (kCols > 256) asm("" : "+l"(line));
    const uint32_t destination =
        tile.from(down / 8 * 8, 0).template landing<Value>(row + down % 8, col);
#pragma unroll
    for (int across = 0; across < kCols; across += kPanelCols) {
      copy_async(destination + Tile::bytes(across), line + across, row + down < valid_rows);
    }
  });
}

// A 16-bit matrix of kRows rows in shared memory, kept as panels of 64 columns. Each panel has
// the swizzle that wgmma expects, which also spares ldmatrix any bank conflict.
template <int kRows>
struct Panels {
  static constexpr int kRowBytes = kPanelCols * sizeof(bf16);
  static constexpr int kPanelBytes = kRows * kRowBytes;

  uint32_t base;

  static constexpr int bytes(int cols) { return cols / kPanelCols * kPanelBytes; }

  // The part from this row, a multiple of 8, and this column, a multiple of 64, on.
  __device__ Panels from(int row, int col) const { return {base + row * kRowBytes + bytes(col)}; }

  // The address of the eight columns that hold `col`.
  __device__ uint32_t at(uint32_t row, uint32_t col) const {
    return base + col / kPanelCols * kPanelBytes + row * kRowBytes + ((col / 8 ^ row) % 8) * 16;
  }

  // Where 16 bytes of Values arrive. FP8 fills the first half of its eight rows' room, without
  // gaps, since copies that leave gaps are several times slower.
  template <class Value>
  __device__ uint32_t landing(uint32_t row, uint32_t col) const {
    if constexpr (sizeof(Value) > 1) return at(row, col);
    return from(row / kWarpRows * kWarpRows, 0).base + row % kWarpRows * kPanelCols + col;
  }

  // Each thread has its own copy of its row's scales, in the half of the last panel that FP8 leaves
  // free and that widen() fills last.
  template <int kCols>
  __device__ uint32_t scales_landing(uint32_t row, uint32_t col) const {
    return landing<fp8>(row, col) + bytes(kCols - kPanelCols) + kWarpRows * kPanelCols;
  }

  // gather_rows() for rows that lie `stride` values apart.
  template <int kCols, int kThreads, int kCount = kRows, class Value>
  __device__ void fill(const Value* source, int stride, int valid_rows) const {
    gather_rows<kCols, kThreads, kCount>(
        *this, [&](int row) { return source + row * stride; }, valid_rows);
  }

  // Goes with each copy of kCols columns of FP8, whose rows have their scales at scales_of(row).
  template <int kCols, int kThreads, int kCount = kRows, class ScalesOf>
  __device__ void gather_scales(ScalesOf scales_of, int valid_rows) const {
    static_assert(kCols <= kCacheScaleCols || kCols == 4 * kCacheScaleCols);
    for_own_rows<fp8, kThreads, kCount>([&](int row, int down, int col) {
      const uint32_t destination = from(down, 0).template scales_landing<kCols>(row, col);
      if constexpr (kCols > kCacheScaleCols) {
        copy_async(destination, scales_of(row + down), row + down < valid_rows);
      } else {
        copy_float_async(destination, scales_of(row + down), row + down < valid_rows);
      }
    });
  }

  // Completes a copy of Values. The thread that copied FP8 spreads it out, within its warp's rows,
  // so only that thread's own copies need to have finished.
  template <int kCols, int kThreads, class Value, class Operand = bf16>
  __device__ void widen() const {
    if constexpr (sizeof(Value) == 1) {
      wait_for_copies<0>();
      for_own_rows<fp8, kThreads, kRows>([&](int row, int down, int col) {
        const uint32_t left = from(down, 0).at(row, col);
        const uint32_t landed = from(down, 0).template landing<fp8>(row, col);
        const uint32_t scales = from(down, 0).template scales_landing<kCols>(row, col);
        uint4 next = load_shared(landed);
        uint32_t scale = 0;
#pragma unroll
        for (int across = 0; across < kCols; across += kPanelCols) {
          const uint4 narrow = next;
          if (across + kPanelCols < kCols) next = load_shared(landed + bytes(across + kPanelCols));
          if (across % kCacheScaleCols == 0) {
            const float wide = load_shared_float(scales + across / kCacheScaleCols * sizeof(float));
            scale = pack_as<Operand>(wide, wide);
          }
          __syncwarp();
          store_widened<Operand>(left + bytes(across), narrow.x, narrow.y, scale);
          store_widened<Operand>((left ^ 16) + bytes(across), narrow.z, narrow.w, scale);
        }
      });
    }
  }

  // The 16 x 16 block at (row, col) as the left operand of mma_16x8x16.
  __device__ void load(uint32_t (&a)[4], int row, int col) const {
    load_matrices(a, block_row(row, col));
  }

  // low, high += a * B^T, for the upper and the lower half of the 16 x 16 block B at (row, col).
  __device__ void multiply_transposed(float (&low)[4], float (&high)[4], const uint32_t (&a)[4],
                                      int row, int col) const {
    uint32_t b[4];
    load_matrices(b, block_row(row, col));
    mma_16x8x16(low, a, b[0], b[2]);
    mma_16x8x16(high, a, b[1], b[3]);
  }

  // low, high += a * B, for the left and the right half of that block.
  __device__ void multiply(float (&low)[4], float (&high)[4], const uint32_t (&a)[4], int row,
                           int col) const {
    uint32_t b[4];
    load_matrices_transposed(b, block_row(row, col));
    mma_16x8x16(low, a, b[0], b[1]);
    mma_16x8x16(high, a, b[2], b[3]);
  }

 private:
  __device__ uint32_t block_row(int row, int col) const {
    const uint32_t lane = threadIdx.x % kWarpSize;
    return at(lane % 16, col % kPanelCols + lane / 16 * 8) + row * kRowBytes + bytes(col);
  }

  static __device__ uint4 load_shared(uint32_t address) {
    uint4 words;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
    return words;
  }

  template <class Operand>
  static __device__ void store_widened(uint32_t address, uint32_t first, uint32_t second,
                                       uint32_t scale) {
    asm volatile(
        "st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address),
        "r"(widen_pair<Operand, 0>(first, scale)), "r"(widen_pair<Operand, 1>(first, scale)),
        "r"(widen_pair<Operand, 0>(second, scale)), "r"(widen_pair<Operand, 1>(second, scale))
        : "memory");
  }
};

// Brings a warp's left operands, 16 rows by 128 columns at a time, from memory into registers. It
// involves no other warp, and the next ones can be on their way while these are in use.
class OperandFeed {
 public:
  static constexpr int kCols = 128;
  static constexpr int kBytes = Panels<16>::bytes(kCols);  // For each warp of the block.
  using Operands = uint32_t[kCols / 16][4];

  __device__ explicit OperandFeed(uint32_t shared)
      : buffer_{shared + threadIdx.x / kWarpSize * kBytes} {}

  __device__ void request(const bf16* source, int stride, int valid_rows) const {
    buffer_.fill<kCols, kWarpSize>(source, stride, valid_rows);
    commit_copies();
  }

  __device__ void take(Operands& operands) const {
    wait_for_copies<0>();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kCols / 16; ++step) buffer_.load(operands[step], 0, 16 * step);
    __syncwarp();
  }

 private:
  Panels<16> buffer_;
};

// Stores the first `valid_rows` of a warp's 16 rows of sums. Neighbouring lanes trade halves so
// that every store fills whole sectors.
template <int kBlocks>
__device__ void store_sums(const float (&sums)[kBlocks][4], bf16* out, int stride, int valid_rows) {
  const int lane = threadIdx.x % kWarpSize;
  const bool odd = lane % 2 != 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane / 4 + 8 * half;
    bf16* line = out + row * stride + (odd ? 8 : 0) + (lane & 2) * 2;
#pragma unroll
    for (int block = 0; block < kBlocks; block += 2) {
      const uint32_t left = pack_bf16(sums[block][2 * half], sums[block][2 * half + 1]);
      const uint32_t right = pack_bf16(sums[block + 1][2 * half], sums[block + 1][2 * half + 1]);
      const uint32_t traded = __shfl_xor_sync(kWholeWarp, odd ? left : right, 1);
      if (row < valid_rows) {
        *reinterpret_cast<uint2*>(line + 8 * block) = {odd ? traded : left, odd ? right : traded};
      }
    }
  }
}

}  // namespace lockstep::cuda
