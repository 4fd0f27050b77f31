#include <algorithm>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/compressor.cuh"
#include "backend/cuda/attention/decode.cuh"
#include "program/memory.h"

// op::CompressedAttention. Every token, of a prompt too, attends as a decode row does, to a list of
// vectors of its own. The two kernels here come before and after that.
//   Tiles: the first has several blocks for each token. One compresses, one lists the vectors,
//          and in the others a warp prepares a query, or the token's own vector. The second merges
//          the partial results with the sink, and rotates them back.
//   Bound: launch latency when decoding, and memory for prompts.
namespace lockstep::cuda {
namespace {

struct Scratch {
  Scratch(void* memory, const Program& program, const Limits& limits,
          const op::CompressedAttention& op)
      : layout(memory),
        rows(static_cast<int32_t>(rows_attended_at_once(program, limits, op))),
        parts(op.heads > 0 ? FixedParts::of(program, limits, op.heads, op.heads, kVectorDim)
                           : FixedParts{}),
        partials(layout, op.heads > 0 ? rows : 0, std::max(op.heads, 1), 1, kVectorDim, parts),
        handles(layout.take<int32_t>(int64_t{rows} * most_vectors(program, limits, op))) {
    const int64_t tokens = program[op.kv].capacity;
    new_vectors.values = layout.take<std::byte>(tokens * program[op.recent.values].row_bytes());
    if (!op.recent.rotated.valid()) return;
    new_vectors.scales = layout.take<float>(tokens * kVectorScales);
    new_vectors.rotated = layout.take<bf16>(tokens * kRopeDim);
  }

  ScratchLayout layout;
  int32_t rows;
  FixedParts parts;
  SplitKvResults partials;
  int32_t* handles;
  VectorPlanes new_vectors;  // Of all the step's tokens.
};

// A run of the step's rows.
struct Tokens {
  StepRows step;
  int first_row;
  AttendedKeys keys;
  int32_t* handles;  // As keys.selected.
  VectorSources vectors;
  WindowTable recent;
  Compressor<kVectorDim> compressor;
  const int32_t* selection;  // Optional.
  int page_entries;
  bf16* q;
  const bf16* kv;
  int kv_cols;
  const float* kv_norm;
  Rope rope;
  int heads;
  float epsilon;
};

__device__ void list_vectors(const Tokens& tokens, int row, Stamp stamp) {
  const int count = tokens.keys.count(blockIdx.x);
  if (count == 0) return enter_op(stamp);
  const StepRows& step = tokens.step;
  const TokenPlace token = step.block_rows > 0
                               ? TokenPlace(step.batch, step.batch.sequences[row / step.block_rows])
                               : TokenPlace(step, row);
  const int recent = min(tokens.keys.window, token.position + 1);
  const auto recent_handle = [&](int i) {
    const int position = token.position + 1 - recent + i;
    const int own = token.row_of(position);
    return own >= 0 ? VectorSources::handle(VectorSources::kNew, own)
                    : VectorSources::handle(VectorSources::kRecent,
                                            tokens.recent.row(token.pages, position));
  };
  const int32_t first = threadIdx.x < recent ? recent_handle(threadIdx.x) : 0;
  enter_op(stamp);
  int32_t* handles = tokens.handles + int64_t{blockIdx.x} * tokens.keys.limit;
  for (int i = threadIdx.x; i < recent; i += blockDim.x) {
    handles[i] = i == threadIdx.x ? first : recent_handle(i);
  }
  const int64_t top_k = tokens.keys.limit - tokens.keys.window;
#pragma unroll 4
  for (int i = threadIdx.x; i < count - recent; i += blockDim.x) {
    const int entry = tokens.selection != nullptr ? tokens.selection[row * top_k + i] : i;
    const int page = __ldg(token.pages + entry / tokens.page_entries);
    handles[recent + i] = VectorSources::handle(
        VectorSources::kEntries, page * tokens.page_entries + entry % tokens.page_entries);
  }
}

// `head` is past the last for the token's own vector.
__device__ void prepare_vector(const Tokens& tokens, int64_t row, int head, Stamp stamp) {
  __shared__ Turns turns;
  const bool padding = tokens.step.is_padding(row);
  int kept = -1;
  if (head == tokens.heads && !padding && tokens.step.block_rows == 0) {
    const TokenPlace token(tokens.step, row);
    kept = tokens.recent.row(token.pages, token.position);
    prefetch_line(tokens.kv_norm + 16 * lane());
  }
  tokens.rope.tabulate(turns, tokens.step.batch.positions[row]);
  enter_op(stamp);
  if (padding || head > tokens.heads) return;
  const bool is_query = head < tokens.heads;
  bf16* query = tokens.q + (row * tokens.heads + head) * kVectorDim;
  WarpVector<kVectorDim> vector;
  vector.load(is_query ? query : tokens.kv + row * tokens.kv_cols);
  vector.normalise(is_query ? nullptr : tokens.kv_norm, tokens.epsilon);
  vector.rotate(turns);
  if (is_query) return vector.store(query);
  tokens.vectors.planes[VectorSources::kNew].store(row, vector.values);
  __syncwarp();
  if (kept >= 0) tokens.vectors.planes[VectorSources::kRecent].store(kept, vector.values);
}

// The grid is [rows, roles].
__global__ __launch_bounds__(512, 2) void prepare_kernel(const __grid_constant__ Tokens tokens,
                                                         Stamp stamp) {
  let_next_kernel_start();
  const int row = tokens.first_row + blockIdx.x;
  const int role = static_cast<int>(blockIdx.y) - tokens.compressor.exists();
  if (role > 0) {
    return prepare_vector(tokens, row, ((role - 1) * blockDim.x + threadIdx.x) / kWarpSize, stamp);
  }
  if (role == 0) return tokens.heads > 0 ? list_vectors(tokens, row, stamp) : enter_op(stamp);
  tokens.compressor.run(tokens.step, row, tokens.rope, tokens.epsilon, stamp,
                        [&](int64_t entry_row, const WarpVector<kVectorDim>& entry) {
                          tokens.vectors.planes[VectorSources::kEntries].store(entry_row,
                                                                               entry.values);
                        });
}

template <int kWays>
__global__ __launch_bounds__(MergeGeometry::kThreads) void finish_kernel(
    const SplitKvResults partials, const AttendedKeys keys, const Rope rope, const float* sinks,
    bf16* out, Stamp stamp) {
  __shared__ Turns turns;
  const int row = blockIdx.x;
  let_next_kernel_start();
  const bool padding = keys.count(row) == 0;
  if (threadIdx.x < partials.heads) prefetch_line(sinks + threadIdx.x);
  rope.tabulate(turns, -keys.positions[row]);
  enter_op(stamp);
  MergeGeometry::for_own_pieces<kWays>(partials, [&](int head, int col) {
    float sums[8];
    partials.merge<kWays>(sums, padding, row, head, col, base2_scale(sinks[head]));
    if (lane() >= kWarpSize / kWays) return;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      if (col >= kUnrotatedDim)
        Rope::turn(sums[i], sums[i + 1], turns[(col - kUnrotatedDim + i) / 2]);
    }
    *reinterpret_cast<uint4*>(out + (int64_t{row} * partials.heads + head) * kVectorDim + col) =
        pack_bf16(sums);
  });
}

// The host has only the extents of a draft round.
int block_rows(const Context& context, const op::CompressedAttention& op) {
  if (op.use != op::WindowUse::kBlock) return 1;
  const Batch& batch = context.batch;
  return batch.extents.tokens / (batch.sequences.empty()
                                     ? batch.extents.samples
                                     : static_cast<int>(batch.sequences.size()));
}

Tokens tokens_of(const Context& context, const op::CompressedAttention& op, const Scratch& scratch,
                 Range rows) {
  Compressor<kVectorDim> compressor;
  if (op.compressor.in.valid()) compressor = {context, op.compressor};
  StepRows step(context);
  AttendedKeys keys{.rows = static_cast<int>(rows.size()),
                    .selected = scratch.handles,
                    .limit = most_vectors(context.program, context.limits, op),
                    .parts = scratch.parts,
                    .positions = step.batch.positions + rows.begin,
                    .window = op.window,
                    .entry_shift = compressor.shift(),
                    .cache_rows = step.batch.cache_rows + rows.begin};
  if (op.use == op::WindowUse::kBlock) {
    step.block_rows = keys.block_rows = block_rows(context, op);
    keys.window = op.window + step.block_rows;
    keys.sequences = step.batch.sequences + rows.begin / step.block_rows;
  }
  if (rows.begin >= step.decoding || step.block_rows > 0)
    keys.parts.most_shift = 0;  // A prompt's rows are one part each.
  return {.step = step,
          .first_row = static_cast<int>(rows.begin),
          .keys = keys,
          .handles = scratch.handles,
          .vectors = {{VectorPlanes::of(context, op.recent), scratch.new_vectors,
                       VectorPlanes::of(context, op.entries)}},
          .recent = WindowTable::of(context.limits, context.program[op.recent.values].cache_group),
          .compressor = compressor,
          .selection = context.data<int32_t>(op.selection),
          .page_entries = context.limits.page_size >> compressor.shift(),
          .q = context.data<bf16>(op.q),
          .kv = context.data<bf16>(op.kv) + op.kv_column,
          .kv_cols = context.cols(op.kv),
          .kv_norm = context.data<float>(op.kv_norm),
          .rope = {context, op.rope},
          .heads = op.heads,
          .epsilon = op.epsilon};
}

void attend(const Context& context, const op::CompressedAttention& op, const Scratch& scratch,
            Range rows) {
  const Tokens tokens = tokens_of(context, op, scratch, rows);
  const int threads = threads_for_tokens(context, tokens.keys.rows);
  const int roles = tokens.compressor.exists() + 1 + ceil_div(op.heads + 1, threads / kWarpSize);
  launch(context, prepare_kernel, {dim3(tokens.keys.rows, roles), dim3(threads)}, tokens,
         context.stamp);
  if (op.use == op::WindowUse::kStoreOnly) return;
  const int cols = op.heads * kVectorDim;
  const DecodeParams decode{.queries = tokens.q + rows.begin * cols,
                            .query_cols = cols,
                            .keys = tokens.keys,
                            .scale = base2_scale(op.softmax_scale),
                            .partials = scratch.partials,
                            .vectors = tokens.vectors};
  // The wide kernel takes longer to get going.
  const bool many = tokens.keys.rows > 4 || context.program.deterministic;
  const bool wide = op.heads > kDecodeHeads && context.generation == kHopper && many;
  (wide ? attend_vectors_wide : attend_vectors)(context, decode);
  const MergeGeometry geometry(decode);
  launch(context, geometry.ways == 4 ? finish_kernel<4> : finish_kernel<1>,
         {geometry.grid, dim3(MergeGeometry::kThreads)}, decode.partials, decode.keys, tokens.rope,
         context.data<float>(op.sinks), context.data<bf16>(op.out) + rows.begin * cols,
         context.stamp);
}

}  // namespace

int64_t scratch_bytes(const Program& program, const Limits& limits,
                      const op::CompressedAttention& op) {
  return Scratch(nullptr, program, limits, op).layout.bytes();
}

// The runs go in order, so that each finds the vectors and entries of those before it.
void run(const Context& context, const op::CompressedAttention& op) {
  const Scratch scratch(context.scratch, context.program, context.limits, op);
  const int block = block_rows(context, op);
  const auto attend_in_runs = [&](Range rows, int most_rows) {
    const Range blocks{rows.begin / block, rows.end / block};
    for (const Range run : cut_evenly(blocks, std::max(1, most_rows / block))) {
      attend(context, op, scratch, {run.begin * block, run.end * block});
    }
  };
  // Only fixed parts tell decode rows from a prompt's.
  const int decoding = scratch.parts.used() && block == 1 ? decode_rows(context.batch) : 0;
  attend_in_runs({0, decoding}, std::min(scratch.rows, scratch.parts.rows_at_once));
  attend_in_runs({decoding, context.rows(op.kv)}, scratch.rows);
}

}  // namespace lockstep::cuda
