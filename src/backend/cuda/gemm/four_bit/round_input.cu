#include "backend/cuda/gemm/four_bit/round_input.h"

#include <algorithm>

#include "backend/cuda/gemm/four_bit/codes.cuh"

// Rounds the experts' input to E4M3, with a power of two as each row's scale. DeepSeek has such a
// scale for every 128 columns, which gives the same values down to 2^-13 of a row's largest.
//   Tiles: a thread takes 16 columns of a row, and a block as many rows as give it four warps.
//   Warps: all alike. A token that goes to several experts is rounded once.
//   Bound: launch latency when decoding, and memory for prompts.
namespace lockstep::cuda::four_bit {
namespace {

constexpr int kThreadCols = kRunCols / 2;
constexpr int kMaxThreads = kMostRoundedCols / kThreadCols;
constexpr int kUsualThreads = 128;

struct Rounding {
  GroupedGemm gemm;
  float* scales;
};

// Lane q of a quad takes run q of 128 columns, and two neighbouring quads a half of it each.
__device__ int own_col() {
  return threadIdx.x / 8 * kScaleCols + lane() % 4 * kRunCols + lane() / 4 % 2 * kThreadCols;
}

// Lane i of a quad gets word i of each of its lanes.
__device__ uint4 transpose(uint32_t (&words)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int span = 1 << i / 2;
    const int first = i % 2 * (2 / span);
    const bool lower = (lane() & span) == 0;
    const uint32_t got =
        __shfl_xor_sync(kWholeWarp, lower ? words[first + span] : words[first], span);
    if (lower) words[first + span] = got;
    if (!lower) words[first] = got;
  }
  return {words[0], words[1], words[2], words[3]};
}

// A thread's two runs of eight columns meet one half of each word of codes.
__device__ uint4 round_piece(const uint32_t (&pairs)[2][4], float factor) {
  uint32_t words[kRunWords];
#pragma unroll
  for (int word = 0; word < kRunWords; ++word) {
    float four[4];
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const float2 pair = unpack_bf16(pairs[run][word]);
      four[Mxfp4W4A8::byte_of(run, 0)] = pair.x * factor;
      four[Mxfp4W4A8::byte_of(run, 1)] = pair.y * factor;
    }
    words[word] = __nv_fp8x4_e4m3(float4{four[0], four[1], four[2], four[3]}).__x;
  }
  return transpose(words);
}

// The whole block calls it. Each lane names one of its row's places, or -1.
__device__ void round_row(const Rounding& rounding, int64_t row, int place, uint32_t* of_warps) {
  const Product& product = rounding.gemm.routed;
  const unsigned places = __ballot_sync(kWholeWarp, place >= 0);
  const bool inside = own_col() < product.k;
  alignas(16) uint32_t pairs[2][4] = {};
  if (places != 0 && inside) {
    const auto* from = reinterpret_cast<const uint4*>(static_cast<const bf16*>(product.in) +
                                                      row * product.k + own_col());
    for (int i = 0; i < 2; ++i) reinterpret_cast<uint4&>(pairs[i]) = __ldcg(from + i);
  }
  uint32_t magnitudes = 0;  // Their bits are in the order of their values.
#pragma unroll
  for (int i = 0; i < 8; ++i) magnitudes = __vmaxu2(magnitudes, pairs[i / 4][i % 4] & 0x7fff7fff);
  uint32_t largest = __reduce_max_sync(kWholeWarp, max(magnitudes << 16, magnitudes & 0xffff0000));
  const int warps = blockDim.x / kWarpSize;
  of_warps += threadIdx.y * warps;
  if (lane() == 0) of_warps[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  if (places == 0) return;
  largest = __reduce_max_sync(kWholeWarp, lane() < warps ? of_warps[lane()] : 0);
  const GroupScale scale = GroupScale::of<1>(__uint_as_float(largest), ScaleFormat::kPowerOfTwo);
  const uint4 piece = round_piece(pairs, scale.inverse);
  if (threadIdx.x < kWarpSize && place >= 0) rounding.scales[place] = scale.scale;
  for (unsigned left = places; left != 0; left &= left - 1) {
    const int64_t to = __shfl_sync(kWholeWarp, place, __ffs(left) - 1);
    auto* bytes = static_cast<std::byte*>(product.quantised) + to * product.k + own_col();
    if (inside) *reinterpret_cast<uint4*>(bytes) = piece;
  }
}

__device__ int used_places(const GroupedGemm& gemm) {
  const int tiles = __ldcg(gemm.used_tiles);
  if (tiles == 0) return 0;
  const Tile* last = gemm.tiles + tiles - 1;
  return __ldcg(&last->first_row) + __ldcg(&last->rows);
}

// The input of a gated product has a row for each token, and that of the next one for each place.
__global__ __launch_bounds__(kMaxThreads,
                             2) void round_rows(const __grid_constant__ Rounding rounding,
                                                Stamp stamp) {
  __shared__ uint32_t of_warps[2][kMaxThreads / kWarpSize];
  const GroupedGemm& gemm = rounding.gemm;
  const bool by_place = gemm.gated() && stamp.overlap != Overlap::kBeside;
  if (!by_place) let_next_kernel_start();
  const int rows = gemm.gated() ? gemm.tokens : used_places(gemm);
  begin_work(stamp);
  int turn = 0;
  for (int first = blockIdx.x * blockDim.y; first < rows; first += gridDim.x * blockDim.y) {
    const int64_t row = first + threadIdx.y;
    int place = -1;
    if (row < rows && lane() < (by_place ? gemm.top_k : 1)) {
      place = by_place ? gemm.places[row * gemm.top_k + lane()] : row;
    }
    round_row(rounding, row, place, of_warps[turn++ % 2]);
  }
  end_work(stamp);
}

}  // namespace

void round_input(const Context& context, const GroupedGemm& gemm, int tile_rows) {
  constexpr int kThreadsPerMultiprocessor = 2048;
  const auto threads = static_cast<int>(round_up(gemm.routed.k / kThreadCols, kWarpSize));
  const dim3 block(threads, std::max(1, kUsualThreads / threads));
  // One block has room beside the product before it, so the one after it need not wait to start.
  const bool beside = !gemm.gated() && tile_rows <= kFourBitRowUnit;
  const int64_t room =
      context.multiprocessors * (beside ? 1 : kThreadsPerMultiprocessor / (block.x * block.y));
  const int64_t blocks = ceil_div(gemm.gated() ? gemm.tokens : gemm.max_places, block.y);
  const Overlap overlap =
      rounds_beside_grouping(context, gemm, tile_rows) ? Overlap::kBeside : Overlap::kUsual;
  launch(context, round_rows, {dim3(std::min(blocks, room)), block},
         Rounding{gemm, rounded_scales(gemm)}, context.with(overlap).stamp);
}

}  // namespace lockstep::cuda::four_bit
