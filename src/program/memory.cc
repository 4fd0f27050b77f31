#include "program/memory.h"

#include <algorithm>
#include <set>

#include "plan/step.h"
#include "program/exchange.h"
#include "program/inbox.h"
#include "program/native_fp4.h"

namespace lockstep {
namespace {

constexpr int64_t kMiB = 1 << 20;

// Measured with `bench --rehearse` on Hopper, under CUDA 13.0. The context includes the kernels.
constexpr int64_t kContextBytes = 560 * kMiB;
constexpr int64_t kGraphBytesPerOp = 8192;

// NCCL gives each of up to 32 channels a buffer of 10 MiB for every rank that it receives from. A
// communicator's rings and trees have about three of those, and each NVLink peer that sends to this
// rank directly has one. Peers on other nodes share theirs.
constexpr int64_t kNcclPeerBytes = 32 * 10 * kMiB;
constexpr int64_t kNcclCommunicatorBytes = 3 * kNcclPeerBytes;

// An upper bound of what each op's kernels lay out in scratch memory.
struct ScratchBound {
  // For attention's expanded keys, and for the indexer's scores. Longer contexts go in pieces.
  static constexpr int64_t kContextBudget = 256 * kMiB;
  // Partial results of decode attention, for as many blocks as any GPU runs.
  static constexpr int64_t kSplitKvBytes = 12 * kMiB;

  const Program& program;
  const Limits& limits;

  // A row of a product's input in FP8, with its scales.
  int64_t rounded_row(BufferId weight) const {
    const Buffer& buffer = program[weight];
    return buffer.dtype == DType::kF8E4M3 ? buffer.cols + ceil_div(buffer.cols, 128) * 4 : 0;
  }

  // Deterministic decoding cuts a row's keys into up to 64 parts, whatever the batch.
  int64_t split_kv_bytes(int64_t heads, int64_t value_dim) const {
    const int64_t parts = std::min(kContextBudget, limits.max_running * heads * value_dim * 2 * 64);
    return kSplitKvBytes + (program.deterministic ? parts + parts / 8 : 0);
  }

  int64_t operator()(const op::Linear& op) const {
    const int64_t groups = program[op.in].cols / program[op.weight].cols;
    const int64_t one_group = (program[op.in].row_bytes() + program[op.out].row_bytes()) / groups;
    return program[op.in].capacity *
           (groups * rounded_row(op.weight) + (groups > 1 || op.accumulate ? one_group : 0));
  }

  // Partial sums of the projection, for each 64 columns.
  int64_t operator()(const op::MixStreams& op) const {
    return program[op.out].capacity * ceil_div(program[op.out].cols, 64) * 144;
  }

  int64_t operator()(const op::Mlp& op) const {
    return program[op.in].capacity *
           (2 * program[op.weights.down].cols +
            std::max(rounded_row(op.weights.gate_up), rounded_row(op.weights.down)));
  }

  int64_t operator()(const op::Route& op) const {
    return program[op.in].capacity * program[op.weight].capacity * 4;
  }

  int64_t operator()(const op::Experts& op) const {
    const auto mlp_row = [&](BufferId down) {
      return down.valid() ? 2 * (program[down].cols + program[op.in].cols) + rounded_row(down) : 0;
    };
    const int64_t top_k = program[op.experts].cols;
    const int64_t own_choices = std::min<int64_t>(top_k, op.count);
    return std::min<int64_t>(program[op.in].capacity, op.round_rows) *
           (own_choices * mlp_row(op.routed.down) + mlp_row(op.shared.down) + top_k * 12);
  }

  int64_t operator()(const op::GqaAttention& op) const {
    return split_kv_bytes(op.heads, op.head_dim) +
           int64_t{limits.max_decode_rows()} * op.heads * (2 * op.head_dim + 4);
  }

  int64_t operator()(const op::MlaAttention& op) const {
    const int64_t tokens = limits.max_step_tokens;
    const int64_t key_row = int64_t{op.heads} * (op.nope_dim + op.value_dim) * 2;
    const int64_t keys = round_up(std::min(8 * tokens, kContextBudget / key_row), 128);
    const int64_t prompts = keys * key_row + tokens * op.heads * (op.value_dim + 8) * 4;
    const int64_t latent_row = int64_t{op.heads} * (2 * op.latent_dim + op.rope_dim) * 2;
    const int64_t top_k = op.selection.valid() ? program[op.selection].cols : 0;
    const int64_t rows = std::max<int64_t>(
        limits.max_decode_rows(), top_k > 0 ? std::min(tokens, kContextBudget / latent_row) : 0);
    return std::max(prompts, split_kv_bytes(op.heads, op.latent_dim) +
                                 rows * (latent_row + (op.heads + top_k) * 4));
  }

  // A partial result for each token that may be split, and each token's vector.
  int64_t operator()(const op::CompressedAttention& op) const {
    const int64_t tokens = program[op.kv].capacity;
    return split_kv_bytes(op.heads, op.head_dim) +
           std::min<int64_t>(tokens, kMostSplitRows) * (op.heads * (2 * op.head_dim + 4) + 8) +
           tokens * 2 * op.head_dim;
  }

  int64_t indexer_bytes(const auto& op) const {
    const int64_t tokens = limits.max_step_tokens;
    const int64_t keys = limits.context_length / program[op.cache].tokens_per_row;
    return std::min(kContextBudget, tokens * round_up(keys, 512) / 16 * 17 * 4) +
           tokens * op.heads * (op.head_dim + 4);
  }

  int64_t operator()(const op::Indexer& op) const { return indexer_bytes(op); }
  int64_t operator()(const op::CompressedIndexer& op) const { return indexer_bytes(op); }

  int64_t operator()(const auto& /*op*/) const { return 0; }
};

int64_t batch_bytes(const Program& program, const Limits& limits) {
  int64_t entries = ceil_div(limits.context_length, limits.page_size);
  for (const WindowGroup& group : limits.windows) entries += 2 * (1 + group.run_pages);
  int64_t bytes = limits.max_running * entries * 4;
  for (const Op& op : std::span(program.ops).first(program.pass(0).end)) {
    const auto* sample = std::get_if<op::Sample>(&op.body);
    if (sample == nullptr || op.round > 0) continue;
    const int64_t logits = int64_t{limits.max_decode_rows()} * sample->vocab_size;
    bytes += std::min<int64_t>(kMaxStepEdits, logits) * 12 + logits / 8;
  }
  return bytes;
}

// Allocations above 1 MiB take whole pages of 2 MiB.
int64_t rounding_bytes(const Program& program) {
  int64_t bytes = 0;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.bytes() > kMiB) bytes += round_up(buffer.bytes(), 2 * kMiB) - buffer.bytes();
  }
  return bytes;
}

int64_t nccl_bytes(const Layout& layout, const Program& program) {
  int64_t bytes = 0;
  for (const Group& group : layout.groups) {
    if (group.index_of(program.rank) >= 0) bytes += kNcclCommunicatorBytes;
  }
  std::set<std::pair<GroupId, RankId>> senders;
  for (const auto& [id, pattern] : point_to_point_patterns(program)) {
    const Group& group = layout.groups[id.value];
    const bool first = group.members.front() == program.rank;
    if (pattern == (first ? op::Pattern::kTransfer : op::Pattern::kGather)) continue;
    for (const RankId peer : group.members) {
      if (peer != program.rank && layout.node_of(peer) == layout.node_of(program.rank)) {
        senders.emplace(id, peer);
      }
    }
  }
  return bytes + std::ssize(senders) * kNcclPeerBytes + ordered_sum_bytes(layout, program) +
         rail_buffers(layout) * device_initiated_rail_bytes(program);
}

}  // namespace

BufferId output_of_norm(const Program& program, const op::Any& body) {
  if (const auto* add = std::get_if<op::AddNorm>(&body)) return add->out;
  if (const auto* mix = std::get_if<op::MixStreams>(&body)) return mix->out;
  const auto* norm = std::get_if<op::Norm>(&body);
  const bool whole = norm != nullptr && program[norm->out].cols == program[norm->weight].cols;
  return whole ? norm->out : BufferId{};
}

int64_t rounded_norm_bytes(const Program& program) {
  if (std::ranges::count(program.buffers, DType::kF8E4M3, &Buffer::dtype) == 0) return 0;
  int64_t most = 0;
  for (const Op& op : program.ops) {
    const BufferId id = output_of_norm(program, op.body);
    if (!id.valid()) continue;
    const Buffer& out = program[id];
    most = std::max(most, out.capacity * (out.cols + ceil_div(out.cols, 128) * 4));
  }
  return most;
}

bool has_row_peaks(const Buffer& weight) {
  return weight.format.input_element == Element::kE4M3 && weight.capacity % 128 == 0;
}

int64_t row_peak_bytes(const Program& program) {
  int64_t bytes = 0;
  for (const Buffer& buffer : program.buffers) bytes += has_row_peaks(buffer) ? buffer.capacity : 0;
  return bytes;
}

int64_t cuda_scratch_bytes(const Program& program, const Limits& limits) {
  int64_t most = 0;
  for (const Op& op : program.ops) {
    most = std::max(most, std::visit(ScratchBound{program, limits}, op.body));
  }
  return most + kMiB;  // For tables of tiles, and for the alignment of each array.
}

MemoryAccount memory_account(const Layout& layout, const Program& program) {
  MemoryAccount account{
      .weights = program.bytes_in(Storage::kWeight),
      .activations = program.bytes_in(Storage::kActivation) + program.bytes_in(Storage::kState),
      .peer_memory = inbox_bytes(layout, program)};
  if (layout.device != Device::kCuda) return account;
  account.scratch = cuda_scratch_bytes(program, layout.limits) + rounded_norm_bytes(program) +
                    row_peak_bytes(program);
  if (layout.native_fp4) account.scratch += native_fp4_bytes(program);
  account.batch = batch_bytes(program, layout.limits);
  account.rounding = rounding_bytes(program);
  account.nccl = nccl_bytes(layout, program);
  account.context = kContextBytes;
  for (const GraphShape graph : layout.graphs()) {
    const int32_t pass = choose_pass(layout.passes(), graph.tokens(), true);
    account.graphs += program.pass(pass, graph.draft_rounds).size() * kGraphBytesPerOp;
  }
  return account;
}

int64_t bytes_after_loading(const Layout& layout, const MemoryAccount& account) {
  return account.total() - (layout.device == Device::kCuda ? account.graphs : account.activations);
}

}  // namespace lockstep
