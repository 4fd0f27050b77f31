#include <algorithm>

#include "backend/cuda/streams/mixing.cuh"
#include "base/range.h"

// op::MixStreams for few tokens, in two kernels that spread the projection's weights over the GPU.
// The first lets the branch enter the streams, and projects them.
//   Tiles: a block takes 64 columns of every stream, for 8 tokens at a time. Its sums are one part
//          of each token's.
//   Warps: eight, with the weights for 32 columns of one stream in their registers.
// The second adds up the parts. One block for each token writes its output, and another its gates.
//   Bound: latency, the longest of which is Sinkhorn's iteration.
namespace lockstep::cuda {
namespace {

static_assert(kMaxStreamCols == 8 * rowwise::kMaxThreads);

constexpr int kPartCols = 64;
constexpr int kThreads = kStreams * kPartCols;
constexpr int kWarps = kThreads / kWarpSize;
// Up to here, one pass would spend more on giving each cluster all the weights than it saves.
constexpr int kMostRows = 384;

// The grid is [parts, blocks that share the tiles], and `sums` is [rows, parts].
__global__ __launch_bounds__(kThreads, 2) void enter_streams(const __grid_constant__ Mixing mixing,
                                                             StreamSums* sums, Stamp stamp) {
  __shared__ uint4 entered[kStreams][kPartCols];
  __shared__ TileSums warp_sums[kWarps];
  let_next_kernel_start();
  const int stream = threadIdx.x / kPartCols;
  const int place = threadIdx.x % kPartCols;
  const int col = blockIdx.x * kPartCols + place / kWarpSize * kWarpSize + lane() % 4 * 8;
  float4 weights[kLogitBlocks][2];
#pragma unroll
  for (int i = 0; i < 2 * kLogitBlocks; ++i) {
    const float* own = mixing.weights(i / 2 * 8 + lane() / 4, stream, col);
    weights[i / 2][i % 2] = reinterpret_cast<const float4*>(own)[i % 2];
  }
  // A warp works out only some of the products.
  TileSums& own = warp_sums[threadIdx.x / kWarpSize];
  for (int i = lane() % 4; i < StreamSums::kPairs; i += 4) own.tokens[lane() / 4].products[i] = 0;
  enter_op(stamp);
  const int step = gridDim.y * kTileTokens;
  StreamTerms terms;
  terms.load(mixing, blockIdx.y * kTileTokens + lane() / 4, col, stream);
#pragma unroll 1
  for (int first = blockIdx.y * kTileTokens; first < mixing.rows; first += step) {
    const int row = first + lane() / 4;
    uint4 values[1];
    terms.mix(values);
    if (first + step < mixing.rows) terms.load(mixing, row + step, col, stream);
    entered[stream][place] = values[0];
    __syncthreads();  // All have read the old streams.
    if (row < mixing.rows) *mixing.stream(row, stream, col) = values[0];
    own.project(values,
                [&](int, int half, int block) { return split_weights(weights[block][half]); });
    own.multiply(2 * stream, entered[0][place], entered[1][place], values[0]);
    if (stream >= 2) own.multiply(2 * stream + 4, entered[2][place], entered[3][place], values[0]);
    __syncthreads();
    const int64_t token = threadIdx.x / kSumPieces;
    if (token >= min(kTileTokens, mixing.rows - first)) continue;
    reinterpret_cast<float4*>(sums + (first + token) * gridDim.x +
                              blockIdx.x)[threadIdx.x % kSumPieces] =
        sum_pieces(warp_sums, kWarps, threadIdx.x);
  }
}

// The grid is [rows, roles], and a thread has eight columns.
__global__ __launch_bounds__(rowwise::kMaxThreads) void leave_streams(
    const __grid_constant__ Mixing mixing, const StreamSums* sums, Stamp stamp) {
  constexpr int kWarpParts = 8 * kWarpSize / kPartCols;
  __shared__ StreamSums warp_sums[rowwise::kMaxThreads / kWarpSize];
  let_next_kernel_start();
  const bool gating = blockIdx.y + 1 < gridDim.y;
  const int warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  StreamLogits logits = mixing.make_logits();
  alignas(16) rowwise::Piece weights;
  rowwise::load(mixing.weight + threadIdx.x * 8, weights);
  enter_op(stamp);
  const Collapse collapse(mixing, gating ? mixing.rows : blockIdx.x, threadIdx.x * 8);
  if (lane() < kSumPieces) {
    reinterpret_cast<float4*>(warp_sums + warp)[lane()] =
        sum_pieces(sums + (int64_t{blockIdx.x} * warps + warp) * kWarpParts, kWarpParts, lane());
  }
  __syncthreads();
  if (gating && warp > 0) return;
  logits.add_up(warp_sums, warps);
  if (gating) {
    logits.write_gates(mixing.gates + int64_t{blockIdx.x} * kGates);
  } else {
    collapse.write(logits.shares(), weights);
  }
}

}  // namespace

int64_t scratch_bytes(const Program& program, const Limits& /*limits*/, const op::MixStreams& op) {
  const Buffer& out = program[op.out];
  return out.capacity * (out.cols / kPartCols) * int64_t{sizeof(StreamSums)};
}

void run(const Context& context, const op::MixStreams& op) {
  const Mixing mixing{.in = context.data<bf16>(op.in),
                      .streams = context.data<bf16>(op.streams),
                      .gates = context.data<float>(op.gates),
                      .projection = context.data<float>(op.projection),
                      .base = context.data<float>(op.base),
                      .scale = context.data<float>(op.scale),
                      .weight = context.data<float>(op.weight),
                      .out = context.data<bf16>(op.out),
                      .rounded = rowwise::rounded_output(context, op.out),
                      .mean = context.data<bf16>(op.mean),
                      .mean_cols = op.mean.valid() ? context.cols(op.mean) : 0,
                      .op = op,
                      .logits = static_cast<int>(context.program[op.projection].capacity),
                      .rows = context.rows(op.out),
                      .hidden = context.cols(op.out)};
  // The two forms add up in different orders.
  const bool many = mixing.rows > kMostRows && !context.program.deterministic;
  if (many && mix_in_one_pass(context, mixing)) return;
  auto* sums = static_cast<StreamSums*>(context.scratch);
  const int parts = mixing.hidden / kPartCols;
  const int sharers =
      std::clamp<int>(2 * context.multiprocessors / parts, 1, ceil_div(mixing.rows, kTileTokens));
  launch(context, enter_streams, {dim3(parts, sharers), dim3(kThreads)}, mixing, sums,
         context.stamp);
  const int roles = mixing.logits == kStreamLogits ? 2 : 1;
  launch(context, leave_streams, {dim3(mixing.rows, roles), dim3(mixing.hidden / 8)}, mixing, sums,
         context.stamp);
}

}  // namespace lockstep::cuda
