#include "backend/cuda/rowwise.h"

#include <algorithm>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/moe/places.cuh"
#include "backend/cuda/row_pieces.cuh"
#include "base/range.h"

// Embedding, RMS norms, the mixing of experts' outputs, and copies of rows.
//   Tiles: a block takes one row, and a thread one or two pieces of 8 columns.
//          One multiprocessor would be slow to read a long row of all its experts, so with few
//          rows a cluster shares each.
//   Warps: all alike. A norm reduces once over the row.
//   Bound: launch latency when decoding, and memory for prompts.
namespace lockstep::cuda {
namespace {

using namespace rowwise;

// Some of a row's choices, which are loaded together.
struct Choices {
  static constexpr int kCount = 8;

  int places[kCount];
  float weights[kCount];

  // The experts' first product has entered its op before a kernel that mixes can start. So with
  // kEarly, which passes by L1, this may come before enter_op().
  template <bool kEarly = false>
  __device__ void load(const ExpertOutputs& mixture, int64_t row, int first) {
    const auto read = [&](const auto* all, int i) {
      const auto* own = all + row * mixture.top_k + first + i;
      return kEarly ? __ldcg(own) : *own;
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool chosen = first + i < mixture.top_k;
      places[i] = chosen ? read(mixture.places, i) : -1;
      weights[i] = chosen ? read(mixture.weights, i) : 0;
    }
  }
};

// `early` is optional: the row's first choices.
__device__ __forceinline__ uint4 mix(const ExpertOutputs& mixture, const Choices* early,
                                     int64_t row, int cols, int col) {
  const uint4 shared =
      mixture.shared != nullptr ? piece_at(mixture.shared, row, cols, col) : uint4{};
  Piece sum = {};
  for (int first = 0; first < mixture.top_k; first += Choices::kCount) {
    Choices choices;
    if (early != nullptr && first == 0) {
      choices = *early;
    } else {
      choices.load(mixture, row, first);
    }
    const auto& [places, weights] = choices;
    uint4 pieces[Choices::kCount];
#pragma unroll
    for (int i = 0; i < Choices::kCount; ++i) {
      pieces[i] = places[i] >= 0 ? piece_at(mixture.routed, places[i], cols, col) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < Choices::kCount; ++i)
      add_scaled(pieces[i], places[i] >= 0 ? weights[i] : 0, sum);
  }
  add_scaled(shared, 1, sum);
  return pack_bf16(sum);
}

// Blocks so small have room beside the product before them. The grid is [rows, pieces of a row].
constexpr int kFewThreads = 128;

__global__ __launch_bounds__(kFewThreads) void mix_few_rows(ExpertOutputs mixture, bf16* out,
                                                            int cols, Stamp stamp) {
  let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int col = (blockIdx.y * kFewThreads + threadIdx.x) * 8;
  Choices choices;
  choices.load</*kEarly=*/true>(mixture, row, 0);
  // The first row's blocks always stay to wait for the kernel before.
  bool needed = !mixture.only_chosen_rows || mixture.top_k > Choices::kCount || row == 0;
  for (const int place : choices.places) needed |= place >= 0;
  if (!needed) return;
  enter_op(stamp);
  if (col >= cols) return;
  *reinterpret_cast<uint4*>(out + row * cols + col) = mix(mixture, &choices, row, cols, col);
}

// A block takes up to 32 rows, of which in a wide exchange few are needed.
__global__ __launch_bounds__(kMaxThreads) void mix_rows(ExpertOutputs mixture, bf16* out, int rows,
                                                        int cols, Stamp stamp) {
  let_next_kernel_start();
  enter_op(stamp);
  const int own = blockIdx.x + lane() * gridDim.x;
  const bool needed =
      own < rows && (!mixture.only_chosen_rows || has_place(mixture.places, mixture.top_k, own));
  for (unsigned left = __ballot_sync(kWholeWarp, needed); left != 0; left &= left - 1) {
    const int64_t row = blockIdx.x + (__ffs(left) - 1) * gridDim.x;
    for (int col = threadIdx.x * 8; col < cols; col += blockDim.x * 8) {
      *reinterpret_cast<uint4*>(out + row * cols + col) = mix(mixture, nullptr, row, cols, col);
    }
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
  Fp8Input rounded;  // Optional.
};

// Computes the values to normalise, and updates the residual.
template <bool kMixes>
__device__ void gather_piece(const NormArguments& args, const Choices* early, int64_t row, int col,
                             Piece& values) {
  if (args.accumulate) load(args.residual + row * args.cols + col, values);
  auto& in = *reinterpret_cast<uint4*>(args.in + row * args.in_stride + col);
  const uint4 packed = kMixes ? mix(args.mixture, early, row, args.cols, col) : in;
  if (kMixes) in = packed;
  add_scaled(packed, args.in_scale, values);
  if (args.residual != nullptr) store(values, args.residual + row * args.cols + col);
}

template <int kPieces, bool kMixes = false, int kBlocks = 1>
__global__ __launch_bounds__(kMaxThreads / kBlocks) void normalise_rows(
    const __grid_constant__ NormArguments args, Stamp stamp) {
  let_next_kernel_start();
  const auto col_of = [](int piece) {
    return static_cast<int>((piece + blockIdx.x % kBlocks) * blockDim.x + threadIdx.x) * 8;
  };
  alignas(16) Piece weights[kPieces] = {};
  alignas(16) Piece values[kPieces] = {};
#pragma unroll
  for (int p = 0; p < kPieces; ++p) {
    if (col_of(p) < args.cols) load(args.weight + col_of(p), weights[p]);
  }
  const int64_t row = blockIdx.x / kBlocks;
  Choices choices;
  if (kBlocks > 1) {
    choices.load</*kEarly=*/true>(args.mixture, row, 0);
    sync_cluster();
  }
  enter_op(stamp);
  float squares = 0;
#pragma unroll
  for (int p = 0; p < kPieces; ++p) {
    if (col_of(p) < args.cols)
      gather_piece<kMixes>(args, kBlocks > 1 ? &choices : nullptr, row, col_of(p), values[p]);
#pragma unroll
    for (const float value : values[p]) squares += value * value;
  }
  const float scale = rsqrtf(row_sum<kBlocks>(squares) / args.cols + args.epsilon);
#pragma unroll
  for (int p = 0; p < kPieces; ++p) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[p][i] = values[p][i] * scale * weights[p][i];
    if (col_of(p) < args.cols) store(values[p], args.out + row * args.cols + col_of(p));
    if (args.rounded.values != nullptr)
      store_rounded(values[p], args.rounded, row, args.cols, col_of(p));
  }
}

__global__ void zero_rows(uint16_t* out, int64_t row_words, Stamp stamp) {
  enter_op(stamp);
  for (int64_t i = threadIdx.x; i < row_words; i += blockDim.x) out[blockIdx.x * row_words + i] = 0;
}

__global__ void add_floats(float* out, const float* terms, int64_t count, Stamp stamp) {
  enter_op(stamp);
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) out[index] += terms[index];
}

template <class Value>
__global__ void embed_rows(op::Embed op, const Value* table, int64_t table_rows, int cols,
                           const Token* tokens, const Token* last_tokens, Value* out, Stamp stamp) {
  let_next_kernel_start();
  Token token = tokens[blockIdx.x];
  enter_op(stamp);
  if (token < 0) token = last_tokens[~token];
  const int64_t row = token - op.first_token;
  const bool held = row >= 0 && row < table_rows;
  out += int64_t{blockIdx.x} * cols;
  if constexpr (std::is_same_v<Value, int32_t>) {
    for (int col = threadIdx.x; col < cols; col += blockDim.x) {
      out[col] = held ? table[row * cols + col] : 0;
    }
  } else {
    for (int col = threadIdx.x * 8; col < cols; col += blockDim.x * 8) {
      Piece values = {};
      if (held) load(table + row * cols + col, values);
#pragma unroll
      for (float& value : values) value *= op.scale;
      store(values, out + col);
    }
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

LaunchDims block_per_row(int rows, int cols) {
  const int64_t threads = round_up(ceil_div(cols, 8), kWarpSize);
  return {dim3(rows), dim3(std::min<int64_t>(threads, kMaxThreads))};
}

LaunchDims block_per_row(const Context& context, BufferId buffer) {
  return block_per_row(context.rows(buffer), context.cols(buffer));
}

template <class Value>
void embed(const Context& context, const op::Embed& op) {
  launch(context, embed_rows<Value>, block_per_row(context, op.out), op,
         context.data<Value>(op.table), context.program[op.table].capacity, context.cols(op.out),
         op.next ? context.chains.next_tokens : context.device_batch.tokens,
         context.data<Token>(op.last_tokens), context.data<Value>(op.out), context.stamp);
}

void normalise(const Context& context, BufferId out, NormArguments args) {
  args.rounded = rounded_output(context, out);
  static_assert(kMaxNormCols == 2 * kMaxThreads * 8 && kMaxMixedNormCols == kMaxThreads * 8);
  // Each group of a row is normalised as a row of its own.
  const LaunchDims whole =
      block_per_row(context.rows(out) * (context.cols(out) / args.cols), args.cols);
  constexpr int kBlocks = 4;
  if (args.mixture.out.valid() && context.generation >= kHopper && args.cols > 4096 &&
      context.rows(out) * kBlocks <= context.multiprocessors) {
    const dim3 block(round_up(ceil_div(whole.block.x, kBlocks), kWarpSize));
    return launch(context, normalise_rows<1, true, kBlocks>,
                  {dim3(whole.grid.x * kBlocks), block, 0, kBlocks}, args, context.stamp);
  }
  auto* kernel = args.cols <= kMaxThreads * 8 ? normalise_rows<1> : normalise_rows<2>;
  launch(context, args.mixture.out.valid() ? normalise_rows<1, true> : kernel, whole, args,
         context.stamp);
}

}  // namespace

void run(const Context& context, const op::Zero& op) {
  launch(context, zero_rows, block_per_row(context, op.out), context.data<uint16_t>(op.out),
         context.program[op.out].row_bytes() / 2, context.stamp);
}

void add_to(const Context& context, BufferId out, const float* terms) {
  const int64_t count = int64_t{context.rows(out)} * context.cols(out);
  launch(context, add_floats, {dim3(ceil_div(count, kMaxThreads)), dim3(kMaxThreads)},
         context.data<float>(out), terms, count, context.stamp);
}

void run(const Context& context, const op::Embed& op) {
  (context.program[op.table].dtype == DType::kI32 ? embed<int32_t> : embed<bf16>)(context, op);
}

void run(const Context& context, const op::PickSamples& op) {
  // It only copies, so a float32 counts as two columns.
  const auto cols = static_cast<int>(context.program[op.out].row_bytes() / sizeof(bf16));
  launch(context, pick_rows, block_per_row(context, op.out), context.data<bf16>(op.in),
         context.device_batch.samples, cols, context.data<bf16>(op.out), context.stamp);
}

void run(const Context& context, const op::KeepTokens& op) {
  constexpr int kThreads = 128;
  const int count = context.rows(op.in);
  launch(context, keep_tokens, {dim3(ceil_div(count, kThreads)), dim3(kThreads)},
         context.data<Token>(op.in), context.device_batch.samples, count,
         context.data<Token>(op.last_tokens), context.stamp);
}

void run(const Context& context, const op::Norm& op) {
  const int cols = context.cols(op.weight);
  normalise(context, op.out,
            {.in = context.data<bf16>(op.in),
             .in_stride = cols < context.cols(op.out) ? cols : context.cols(op.in),
             .residual = nullptr,
             .weight = context.data<float>(op.weight),
             .out = context.data<bf16>(op.out),
             .cols = cols,
             .epsilon = op.epsilon});
}

void run(const Context& context, const ExpertOutputs& mixture) {
  LaunchDims geometry = block_per_row(context, mixture.out);
  const int rows = context.rows(mixture.out);
  if (rows <= context.multiprocessors * (mixture.only_chosen_rows ? 4 : 1)) {
    const int cols = context.cols(mixture.out);
    return launch(context, mix_few_rows,
                  {dim3(rows, ceil_div(cols, 8 * kFewThreads)), dim3(kFewThreads)}, mixture,
                  context.data<bf16>(mixture.out), cols, context.stamp);
  }
  if (mixture.only_chosen_rows) {
    geometry.grid.x =
        std::max<int>(ceil_div(rows, kWarpSize), std::min(rows, 4 * context.multiprocessors));
  }
  launch(context, mix_rows, geometry, mixture, context.data<bf16>(mixture.out), rows,
         context.cols(mixture.out), context.stamp);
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
