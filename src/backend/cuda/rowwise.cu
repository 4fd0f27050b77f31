#include "backend/cuda/rowwise.h"

#include <algorithm>

#include "backend/cuda/launch.cuh"
#include "base/range.h"

// Embedding, RMS norms, the mixing of experts' outputs, and copies of rows.
//   Tiles: a block takes one row, and a thread one or two pieces of 8 columns.
//   Warps: all alike. A norm reduces once over the block.
//   Bound: launch latency when decoding, and memory for prompts.
namespace lockstep::cuda {
namespace {

constexpr int kMaxThreads = 1024;
using Piece = float[8];

__device__ void load(const bf16* from, Piece& piece) {
  unpack_bf16(*reinterpret_cast<const uint4*>(from), piece);
}

__device__ void load(const float* from, Piece& piece) {
  reinterpret_cast<float4*>(piece)[0] = reinterpret_cast<const float4*>(from)[0];
  reinterpret_cast<float4*>(piece)[1] = reinterpret_cast<const float4*>(from)[1];
}

__device__ void store(const Piece& piece, bf16* to) {
  *reinterpret_cast<uint4*>(to) = pack_bf16(piece);
}

__device__ void store(const Piece& piece, float* to) {
  reinterpret_cast<float4*>(to)[0] = {piece[0], piece[1], piece[2], piece[3]};
  reinterpret_cast<float4*>(to)[1] = {piece[4], piece[5], piece[6], piece[7]};
}

__device__ void add_scaled(uint4 packed, float scale, Piece& sum) {
  Piece piece;
  unpack_bf16(packed, piece);
#pragma unroll
  for (int i = 0; i < 8; ++i) sum[i] += scale * piece[i];
}

__device__ const uint4& piece_at(const void* matrix, int64_t row, int cols, int col) {
  return *reinterpret_cast<const uint4*>(static_cast<const bf16*>(matrix) + row * cols + col);
}

__device__ uint4 mix(const ExpertOutputs& mixture, int64_t row, int cols, int col) {
  constexpr int kAtOnce = 6;  // Loads in flight together.
  const uint4 shared =
      mixture.shared != nullptr ? piece_at(mixture.shared, row, cols, col) : uint4{};
  Piece sum = {};
  for (int first = 0; first < mixture.top_k; first += kAtOnce) {
    int places[kAtOnce];
    float weights[kAtOnce];
    uint4 pieces[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool chosen = first + i < mixture.top_k;
      places[i] = chosen ? mixture.places[row * mixture.top_k + first + i] : -1;
      weights[i] = chosen ? mixture.weights[row * mixture.top_k + first + i] : 0;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      pieces[i] = places[i] >= 0 ? piece_at(mixture.routed, places[i], cols, col) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) add_scaled(pieces[i], places[i] >= 0 ? weights[i] : 0, sum);
  }
  add_scaled(shared, 1, sum);
  return pack_bf16(sum);
}

__global__ void mix_rows(ExpertOutputs mixture, bf16* out, int cols, Stamp stamp) {
  let_next_kernel_start();
  enter_op(stamp);
  const int64_t row = blockIdx.x;
  bool needed = !mixture.only_chosen_rows;
  for (int j = 0; j < mixture.top_k && !needed; ++j)
    needed = mixture.places[row * mixture.top_k + j] >= 0;
  for (int col = threadIdx.x * 8; needed && col < cols; col += blockDim.x * 8) {
    *reinterpret_cast<uint4*>(out + row * cols + col) = mix(mixture, row, cols, col);
  }
}

struct NormArguments {
  bf16* in;
  int in_stride;
  float* residual;  // Optional.
  const float* weight;
  bf16* out;
  int cols;
  float epsilon;
  float in_scale = 1;
  bool accumulate = false;
  ExpertOutputs mixture;
};

__device__ float block_sum(float value) {
  __shared__ float sums[kMaxThreads / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_sum(value);
  if (lane == 0) sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / kWarpSize ? sums[lane] : 0);
}

// Computes the values to normalise, and updates the residual.
__device__ void gather_piece(const NormArguments& args, int64_t row, int col, Piece& values) {
  if (args.accumulate) load(args.residual + row * args.cols + col, values);
  auto& in = *reinterpret_cast<uint4*>(args.in + row * args.in_stride + col);
  const bool mixed = args.mixture.out.valid();
  const uint4 packed = mixed ? mix(args.mixture, row, args.cols, col) : in;
  if (mixed) in = packed;
  add_scaled(packed, args.in_scale, values);
  if (args.residual != nullptr) store(values, args.residual + row * args.cols + col);
}

template <int kPieces>
__global__ __launch_bounds__(kMaxThreads) void normalise_rows(
    const __grid_constant__ NormArguments args, Stamp stamp) {
  let_next_kernel_start();
  const auto col_of = [](int piece) {
    return static_cast<int>(piece * blockDim.x + threadIdx.x) * 8;
  };
  alignas(16) Piece weights[kPieces] = {};
  alignas(16) Piece values[kPieces] = {};
#pragma unroll
  for (int p = 0; p < kPieces; ++p) {
    if (col_of(p) < args.cols) load(args.weight + col_of(p), weights[p]);
  }
  enter_op(stamp);
  const int64_t row = blockIdx.x;
  float squares = 0;
#pragma unroll
  for (int p = 0; p < kPieces; ++p) {
    if (col_of(p) < args.cols) gather_piece(args, row, col_of(p), values[p]);
#pragma unroll
    for (const float value : values[p]) squares += value * value;
  }
  const float scale = rsqrtf(block_sum(squares) / args.cols + args.epsilon);
#pragma unroll
  for (int p = 0; p < kPieces; ++p) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[p][i] = values[p][i] * scale * weights[p][i];
    if (col_of(p) < args.cols) store(values[p], args.out + row * args.cols + col_of(p));
  }
}

__global__ void zero_rows(uint16_t* out, int64_t row_words, Stamp stamp) {
  enter_op(stamp);
  for (int64_t i = threadIdx.x; i < row_words; i += blockDim.x) out[blockIdx.x * row_words + i] = 0;
}

__global__ void embed_rows(op::Embed op, const bf16* table, int64_t table_rows, int cols,
                           const Token* tokens, const Token* last_tokens, bf16* out, Stamp stamp) {
  let_next_kernel_start();
  Token token = tokens[blockIdx.x];
  enter_op(stamp);
  if (token < 0) token = last_tokens[~token];
  const int64_t row = token - op.first_token;
  for (int col = threadIdx.x * 8; col < cols; col += blockDim.x * 8) {
    Piece values = {};
    if (row >= 0 && row < table_rows) load(table + row * cols + col, values);
#pragma unroll
    for (float& value : values) value *= op.scale;
    store(values, out + int64_t{blockIdx.x} * cols + col);
  }
}

__global__ void pick_rows(const bf16* in, const SampleRow* samples, int cols, bf16* out,
                          Stamp stamp) {
  let_next_kernel_start();
  const int row = samples[blockIdx.x].token_row;
  enter_op(stamp);
  for (int col = threadIdx.x * 8; col < cols; col += blockDim.x * 8) {
    *reinterpret_cast<uint4*>(out + int64_t{blockIdx.x} * cols + col) =
        piece_at(in, row, cols, col);
  }
}

__global__ void keep_tokens(const Token* in, const SampleRow* samples, int count,
                            Token* last_tokens, Stamp stamp) {
  const int sample = blockIdx.x * blockDim.x + threadIdx.x;
  const int slot = sample < count ? samples[sample].slot : -1;
  enter_op(stamp);
  if (slot >= 0) last_tokens[slot] = in[sample];
}

LaunchDims block_per_row(const Context& context, BufferId buffer) {
  const int64_t threads = round_up(ceil_div(context.cols(buffer), 8), kWarpSize);
  return {dim3(context.rows(buffer)), dim3(std::min<int64_t>(threads, kMaxThreads))};
}

void normalise(const Context& context, BufferId out, const NormArguments& args) {
  static_assert(kMaxNormCols == 2 * kMaxThreads * 8);
  launch(context, args.cols <= kMaxThreads * 8 ? normalise_rows<1> : normalise_rows<2>,
         block_per_row(context, out), args, context.stamp);
}

}  // namespace

void run(const Context& context, const op::Zero& op) {
  launch(context, zero_rows, block_per_row(context, op.out), context.data<uint16_t>(op.out),
         context.program[op.out].row_bytes() / 2, context.stamp);
}

void run(const Context& context, const op::Embed& op) {
  launch(context, embed_rows, block_per_row(context, op.out), op, context.data<bf16>(op.table),
         context.program[op.table].capacity, context.cols(op.out), context.device_batch.tokens,
         context.data<Token>(op.last_tokens), context.data<bf16>(op.out), context.stamp);
}

void run(const Context& context, const op::PickSamples& op) {
  launch(context, pick_rows, block_per_row(context, op.out), context.data<bf16>(op.in),
         context.device_batch.samples, context.cols(op.out), context.data<bf16>(op.out),
         context.stamp);
}

void run(const Context& context, const op::KeepTokens& op) {
  constexpr int kThreads = 128;
  const int count = context.rows(op.in);
  launch(context, keep_tokens, {dim3(ceil_div(count, kThreads)), dim3(kThreads)},
         context.data<Token>(op.in), context.device_batch.samples, count,
         context.data<Token>(op.last_tokens), context.stamp);
}

void run(const Context& context, const op::Norm& op) {
  normalise(context, op.out,
            {.in = context.data<bf16>(op.in),
             .in_stride = context.cols(op.in),
             .residual = nullptr,
             .weight = context.data<float>(op.weight),
             .out = context.data<bf16>(op.out),
             .cols = context.cols(op.out),
             .epsilon = op.epsilon});
}

void run(const Context& context, const ExpertOutputs& mixture) {
  launch(context, mix_rows, block_per_row(context, mixture.out), mixture,
         context.data<bf16>(mixture.out), context.cols(mixture.out), context.stamp);
}

void run(const Context& context, const op::AddNorm& op, const ExpertOutputs& mixture) {
  normalise(context, op.out,
            {.in = context.data<bf16>(op.in),
             .in_stride = context.cols(op.in),
             .residual = context.data<float>(op.residual),
             .weight = context.data<float>(op.weight),
             .out = context.data<bf16>(op.out),
             .cols = context.cols(op.out),
             .epsilon = op.epsilon,
             .in_scale = op.in_scale,
             .accumulate = op.accumulate,
             .mixture = mixture});
}

}  // namespace lockstep::cuda
