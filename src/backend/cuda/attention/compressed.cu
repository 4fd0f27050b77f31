#include <algorithm>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/compressed.cuh"
#include "program/memory.h"

// op::CompressedAttention. Every token, of a prompt too, attends to a list of vectors of its own,
// in compressed_parts.cu. The two kernels here come before and after that, where they are needed.
//   Tiles: the first has a block for each token, which stores it. A decode step leaves that to
//          the indexer, or to the kernel that attends.
//          The second merges the parts of a list with the sink, and rotates the result back.
//   Bound: latency.
namespace lockstep::cuda {
namespace {

// Of a list, where the batch must have no say.
constexpr int kMostFixedParts = 16;

struct Scratch {
  Scratch(void* memory, const Program& program, const Limits& limits,
          const op::CompressedAttention& op)
      : layout(memory),
        parts(op.heads > 0 ? FixedParts::of(program, limits, op.heads, op.heads, kVectorDim)
                           : FixedParts{}),
        partials(layout, std::min<int64_t>(program[op.kv].capacity, kMostSplitRows),
                 std::max(op.heads, 1), 1, kVectorDim, parts) {
    const int64_t tokens = program[op.kv].capacity;
    new_vectors.values = layout.take<std::byte>(tokens * program[op.recent.values].row_bytes());
    if (!op.recent.rotated.valid()) return;
    new_vectors.scales = layout.take<float>(tokens * kVectorScales);
    new_vectors.rotated = layout.take<bf16>(tokens * kRopeDim);
  }

  ScratchLayout layout;
  FixedParts parts;
  SplitKvResults partials;
  VectorPlanes new_vectors;  // Of all the step's tokens.
};

__global__ __launch_bounds__(kVectorThreads,
                             4) void store_tokens(const __grid_constant__ CompressedLayer layer,
                                                  Stamp stamp) {
  let_next_kernel_start();
  store_token(layer, blockIdx.x, stamp);
}

// A thread has kPairs pairs of a head's columns, and loads kAtOnce parts at a time. The grid is
// [rows, runs of kPairs heads].
template <int kPairs, int kAtOnce>
__global__ __launch_bounds__(kVectorThreads) void merge_parts(
    const __grid_constant__ CompressedLayer layer, const SplitKvResults partials, int first_row,
    Stamp stamp) {
  using Pairs = Run<uint32_t, kPairs>;
  constexpr int kHeadThreads = kVectorThreads / kPairs;
  static_assert(kAtOnce <= kWarpSize && kHeadThreads % kWarpSize == 0);
  const int64_t row = first_row + blockIdx.x;
  const int head = blockIdx.y * kPairs + threadIdx.x / kHeadThreads;
  const int place = threadIdx.x % kHeadThreads;
  let_next_kernel_start();
  if (head >= layer.heads) return;
  float2 turns[kPairs];
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const int pair = place * kPairs + i - kUnrotatedDim / 2;
    turns[i] = pair < 0 ? float2{1, 0} : layer.rope.turn_of(pair, layer.step.batch.positions[row]);
  }
  // The sink is a part of its own, without values.
  float top = fmaxf(base2_scale(layer.sinks[head]), -1e30F);
  float total = lane() == 0 ? 1 : 0;
  float2 sums[kPairs] = {};
  enter_op(stamp);
  const int2 slots = partials.slots[blockIdx.x];
  if (slots.x == slots.y) return;
#pragma unroll 1
  for (int first = slots.x; first <= slots.y; first += kAtOnce) {
    const int count = min(kAtOnce, slots.y + 1 - first);
    const int64_t at = int64_t{first} * layer.heads + head;
    const float log = lane() < count ? partials.log_weights[at + lane() * layer.heads] : -INFINITY;
    const Pairs* own = reinterpret_cast<const Pairs*>(partials.outputs) + at * kHeadThreads + place;
    Pairs parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      parts[i] = i < count ? own[i * layer.heads * kHeadThreads] : Pairs{};
    __syncwarp();  // Or the compiler puts the loads off until their use.
    const float best = fmaxf(top, from_ordinal(__reduce_max_sync(kWholeWarp, ordinal_of(log))));
    const float decay = power_of_two(top - best);
    const float weight = power_of_two(log - best);
    top = best;
    total = total * decay + weight;
    for (float2& sum : sums) sum = {sum.x * decay, sum.y * decay};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float factor = __shfl_sync(kWholeWarp, weight, i);
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        const float2 pair = unpack_bf16(parts[i].of[j]);
        sums[j] = {sums[j].x + factor * pair.x, sums[j].y + factor * pair.y};
      }
    }
  }
  const float factor = __fdividef(1, warp_sum(total));
  Pairs merged;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    Rope::turn_back(sums[i].x, sums[i].y, turns[i]);
    merged.of[i] = pack_bf16(sums[i].x * factor, sums[i].y * factor);
  }
  reinterpret_cast<Pairs*>(layer.out + (row * layer.heads + head) * kVectorDim)[place] = merged;
}

// In deterministic mode, decode rows that compute a text again follow each other without limit.
bool is_decoding(const Context& context, const op::CompressedAttention& op) {
  return context.batch.shape_class == ShapeClass::kDecode && op.use == op::WindowUse::kCausal &&
         !context.program.deterministic;
}

// The op after the one at `index`, if that is an indexer which is to store its tokens.
const op::CompressedAttention* stored_by(const Context& context, int32_t index) {
  const std::vector<Op>& ops = context.program.ops;
  if (index < 0 || index + 1 >= std::ssize(ops)) return nullptr;
  const auto* indexer = std::get_if<op::CompressedIndexer>(&ops[index].body);
  const auto* attention = std::get_if<op::CompressedAttention>(&ops[index + 1].body);
  const bool paired = indexer != nullptr && attention != nullptr &&
                      attention->selection == indexer->selection &&
                      ops[index].micro_batch == ops[index + 1].micro_batch &&
                      ops[index].round == ops[index + 1].round;
  if (!paired || !is_decoding(context, *attention)) return nullptr;
  // Otherwise no token ever has a choice, and nothing selects.
  const int most_entries =
      context.limits.context_length / context.program[indexer->cache].tokens_per_row;
  return most_entries > context.cols(indexer->selection) ? attention : nullptr;
}

// The host has only the extents of a draft round.
int block_rows(const Batch& batch) {
  return batch.extents.tokens / (batch.sequences.empty()
                                     ? batch.extents.samples
                                     : static_cast<int>(batch.sequences.size()));
}

CompressedLayer layer_of(const Context& context, const op::CompressedAttention& op,
                         const Scratch& scratch) {
  Compressor<kVectorDim> compressor;
  int most_entries = 0;
  if (op.compressor.in.valid()) {
    compressor = {context, op.compressor};
    most_entries = op.selection.valid() ? context.cols(op.selection)
                                        : context.limits.context_length >> compressor.shift();
  }
  StepRows step(context);
  if (op.use == op::WindowUse::kBlock) step.block_rows = block_rows(context.batch);
  return {.step = step,
          .vectors = {{VectorPlanes::of(context, op.recent), scratch.new_vectors,
                       VectorPlanes::of(context, op.entries)}},
          .recent = {context, op.recent.values},
          .compressor = compressor,
          .selection = context.data<int32_t>(op.selection),
          .window = op.window + step.block_rows,
          .most_entries = most_entries,
          .page_shift = std::countr_zero<uint32_t>(context.limits.page_size) - compressor.shift(),
          .q = context.data<bf16>(op.q),
          .kv = context.data<bf16>(op.kv) + op.kv_column,
          .kv_cols = context.cols(op.kv),
          .kv_norm = context.data<float>(op.kv_norm),
          .sinks = context.data<float>(op.sinks),
          .out = context.data<bf16>(op.out),
          .rope = {context, op.rope},
          .heads = op.heads,
          .scale = base2_scale(op.softmax_scale),
          .epsilon = op.epsilon,
          .decoding = is_decoding(context, op)};
}

void attend(const Context& context, const CompressedLayer& layer, const Scratch& scratch,
            Range range, SplitRows rows) {
  if (range.empty()) return;
  rows.first = static_cast<int>(range.begin);
  rows.count = static_cast<int>(range.size());
  const bool may_share = !scratch.parts.used() && rows.count <= kMostSplitRows;
  rows = attend_parts(context, layer, rows, may_share, scratch.partials);
  if (!rows.splits()) return;
  const auto merge = [&](auto kernel, int block_heads) {
    launch(context, kernel,
           {dim3(rows.count, ceil_div(layer.heads, block_heads)), dim3(kVectorThreads)}, layer,
           scratch.partials, rows.first, context.stamp);
  };
  // With a block for each head, many rows would have to take turns.
  if (!may_share || rows.count * layer.heads > 4 * context.multiprocessors)
    return merge(merge_parts<4, 4>, 4);
  merge(rows.slots() > 8 * rows.count ? merge_parts<1, 24> : merge_parts<1, 8>, 1);
}

}  // namespace

std::optional<CompressedLayer> attention_stored_by_indexer(const Context& context) {
  const op::CompressedAttention* op = stored_by(context, context.stamp.op);
  if (op == nullptr) return {};
  return layer_of(context, *op, Scratch(nullptr, context.program, context.limits, *op));
}

int64_t scratch_bytes(const Program& program, const Limits& limits,
                      const op::CompressedAttention& op) {
  return Scratch(nullptr, program, limits, op).layout.bytes();
}

void run(const Context& context, const op::CompressedAttention& op) {
  const Scratch scratch(context.scratch, context.program, context.limits, op);
  const CompressedLayer layer = layer_of(context, op, scratch);
  const int rows = context.rows(op.kv);
  SplitRows decoding{.stores =
                         layer.decoding && stored_by(context, context.stamp.op - 1) == nullptr};
  if (!layer.decoding)
    launch(context, store_tokens, {dim3(rows), dim3(kVectorThreads)}, layer, context.stamp);
  if (op.use == op::WindowUse::kStoreOnly) return;

  int most_rows = layer.has_long_lists() ? kMostSplitRows : rows;
  if (scratch.parts.used()) {
    decoding.least_shift = scratch.parts.least_shift;
    decoding.own_slots =
        std::min<int>(kMostFixedParts, ceil_div(layer.most_vectors(), 1 << decoding.least_shift));
    most_rows = std::min(kMostSplitRows, scratch.parts.rows_at_once);
  }
  const int decode_end = op.use == op::WindowUse::kBlock ? 0 : layer.step.decoding;
  for (const Range run : cut_evenly({0, decode_end}, most_rows)) {
    attend(context, layer, scratch, run, decoding);
  }
  attend(context, layer, scratch, {decode_end, rows}, {});
}

}  // namespace lockstep::cuda
