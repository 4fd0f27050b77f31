#include "program/cuda_checks.h"

#include <bit>
#include <initializer_list>

#include "base/error.h"
#include "program/cuda_limits.h"

namespace lockstep::cuda {
namespace {

void check_cache(const Buffer& cache) {
  if (cache.dtype != DType::kBF16 && cache.dtype != DType::kF8E4M3) {
    fail_input("CUDA attention cannot read a cache in {}; use --kv-cache-dtype bf16 or fp8",
               name_of(cache.dtype));
  }
}

void check_widths(std::initializer_list<int64_t> widths) {
  for (const int64_t cols : widths) {
    if (cols % 8 == 0) continue;
    fail_input(
        "CUDA attention needs projections whose widths are multiples of 8, not {}; use --device "
        "cpu",
        cols);
  }
}

void check_page_size(const Limits& limits, int32_t needed = kPageSize) {
  if (limits.page_size != needed) {
    fail_input("CUDA attention needs pages of {0} tokens, not {1}; use --page-size {0}", needed,
               limits.page_size);
  }
}

void check_shape(const Program& program, const Limits& limits, const op::GqaAttention& op) {
  check_page_size(limits);
  check_cache(program[op.cache]);
  if (op.head_dim != 64 && op.head_dim != 128) {
    fail_input("CUDA attention needs a head_dim of 64 or 128, not {}; use --device cpu",
               op.head_dim);
  }
}

void check_shape(const Program& program, const Limits& limits, const op::MlaAttention& op) {
  check_page_size(limits);
  check_cache(program[op.cache]);
  const bool heads_fit = DeepSeekHeads::fits(op) || (GlmHeads::fits(op) && op.selection.valid());
  if (op.latent_dim != kLatentDim || op.rope_dim != kRopeDim || !heads_fit) {
    fail_input(
        "CUDA attention needs kv_lora_rank, qk_rope_head_dim, qk_nope_head_dim and v_head_dim of "
        "{}, {}, {} and {} (or {} and {} with an indexer), not {}, {}, {} and {}; use --device cpu",
        kLatentDim, kRopeDim, kNopeDim, kMlaValueDim, GlmHeads::kNope, GlmHeads::kValue,
        op.latent_dim, op.rope_dim, op.nope_dim, op.value_dim);
  }
  check_widths({op.kv_column, program[op.kv].cols, program[op.q].cols});
}

void check_shape(const Program& program, const op::Compressor& compressor) {
  const int64_t ratio = program[compressor.bias].capacity;
  const int64_t most =
      kMostPooledSlots * program[compressor.norm].cols / program[compressor.bias].cols;
  if (!std::has_single_bit<uint64_t>(ratio) || ratio > most) {
    fail_input(
        "CUDA attention needs compress_ratios that are powers of two up to {}, not {}; use "
        "--device cpu",
        most, ratio);
  }
  check_widths({compressor.column, program[compressor.in].cols});
}

void check_shape(const Program& program, const Limits& limits, const op::CompressedAttention& op) {
  check_page_size(limits, static_cast<int32_t>(std::bit_ceil<uint32_t>(limits.page_size)));
  for (const WindowGroup& group : limits.windows) {
    LOCKSTEP_CHECK(std::has_single_bit<uint32_t>(group.page_size));
  }
  check_cache(program[op.recent.values]);
  const int64_t rotated = 2 * program[op.rope.frequencies].cols;
  if (op.head_dim != kVectorDim || rotated != kRopeDim || !op.rope.adjacent_pairs) {
    fail_input(
        "CUDA attention needs a head_dim and a qk_rope_head_dim of {} and {}, not {} and {}; use "
        "--device cpu",
        kVectorDim, kRopeDim, op.head_dim, rotated);
  }
  check_widths({op.kv_column, program[op.kv].cols});
  if (op.compressor.in.valid()) check_shape(program, op.compressor);
}

void check_indexer(const Program& program, const Limits& limits, const auto& op) {
  const int shift = std::countr_zero<uint32_t>(program[op.cache].tokens_per_row);
  check_page_size(limits, kPageSize << shift);
  const int64_t rotated = 2 * program[op.rope.frequencies].cols;
  if (op.head_dim != kIndexDim || rotated != kRopeDim) {
    fail_input(
        "the CUDA indexer needs an index_head_dim and a qk_rope_head_dim of {} and {}, not {} and "
        "{}; use --device cpu",
        kIndexDim, kRopeDim, op.head_dim, rotated);
  }
  const int64_t top_k = program[op.selection].cols;
  if (op.heads > kMostIndexHeads || top_k > kMostSelected) {
    fail_input(
        "the CUDA indexer takes an index_n_heads and an index_topk of at most {} and {}, not {} "
        "and {}; use --device cpu",
        kMostIndexHeads, kMostSelected, op.heads, top_k);
  }
  if (limits.context_length >> shift > kMostIndexedPositions) {
    fail_input(
        "the CUDA indexer takes contexts of at most {0} tokens, not {1}; use --context-length {0}",
        kMostIndexedPositions << shift, limits.context_length);
  }
  if (program[op.cache].dtype == DType::kF32) {
    fail_input(
        "the CUDA indexer caches keys in bfloat16 or FP8, not float32; use --dtype bfloat16");
  }
}

struct ShapeCheck {
  const Program& program;
  const Limits& limits;

  // Kernels move its rows eight columns at a time.
  static void need_pieces(const Buffer& buffer) {
    if (buffer.cols % 8 == 0) return;
    fail_input("{} has {} columns, but the GPU needs a multiple of 8: use --device cpu",
               buffer.name, buffer.cols);
  }

  void need_matrices(std::initializer_list<BufferId> ids) const {
    for (const BufferId id : ids) {
      if (!id.valid()) continue;
      const Buffer& buffer = program[id];
      if (buffer.dtype != DType::kBF16) {
        fail_input("{} is {}, but the GPU computes in bfloat16: use --dtype bfloat16", buffer.name,
                   name_of(buffer.dtype));
      }
      need_pieces(buffer);
    }
  }

  // Quantised weights have a kernel for every shape that their format allows.
  void need_weights(std::initializer_list<BufferId> ids) const {
    for (const BufferId id : ids) {
      if (!id.valid()) continue;
      if (!program[id].scales.valid()) need_matrices({id});
      if (program[id].format.is_four_bit()) {
        need_at_most(program[id].bytes(), kMostFourBitBytes, "bytes in one four-bit matrix");
      }
    }
  }

  static void need_at_most(int64_t value, int64_t most, const char* what) {
    if (value <= most) return;
    fail_input("it has {} {}, but the GPU takes at most {}: use --device cpu", value, what, most);
  }

  void check_norm(const auto& op) const {
    need_matrices({op.in, op.out});
    need_pieces(program[op.weight]);
    need_at_most(program[op.weight].cols, kMaxNormCols, "columns");
  }

  void operator()(const op::AddNorm& op) const { check_norm(op); }
  void operator()(const op::Norm& op) const { check_norm(op); }
  void operator()(const op::Embed& op) const {
    if (program[op.table].dtype != DType::kI32) need_matrices({op.table, op.out});
  }
  void operator()(const op::MixStreams& op) const {
    need_matrices({op.in, op.streams, op.out});
    const int64_t hidden = program[op.out].cols;
    need_at_most(hidden, kMaxStreamCols, "columns");
    if (program[op.streams].cols == kStreams * hidden && hidden % kStreamColUnit == 0) return;
    fail_input(
        "the GPU needs an hc_mult of {} and a hidden_size that {} divides, not {} and {}: use "
        "--device cpu",
        kStreams, kStreamColUnit, program[op.streams].cols / hidden, hidden);
  }

  void operator()(const op::PickSamples& op) const {
    if (program[op.in].dtype != DType::kF32) need_matrices({op.in, op.out});
  }

  void operator()(const op::Linear& op) const {
    need_matrices({op.in});
    need_weights({op.weight});
    const Buffer& weight = program[op.weight];
    const int64_t groups = program[op.in].cols / weight.cols;
    const int64_t group_rows = program[op.out].cols / groups;
    const bool own_weights = groups > 1 && group_rows != weight.capacity;
    if (own_weights && weight.scales.valid() &&
        (weight.format.is_four_bit() || group_rows % weight.format.block_rows != 0)) {
      fail_input(
          "{} has groups of {} rows, which the GPU takes only in bfloat16 or in whole blocks of "
          "FP8: "
          "use --device cpu",
          weight.name, group_rows);
    }
  }

  void operator()(const op::Mlp& op) const {
    need_matrices({op.in, op.out});
    need_weights({op.weights.gate_up, op.weights.down});
  }

  void operator()(const op::Route& op) const {
    need_matrices({op.in, op.weight});
    need_at_most(program[op.weight].capacity, kMaxExperts, "experts");
    need_at_most(op.groups, kMaxExpertGroups, "groups of experts");
    need_at_most(program[op.experts].cols, kMaxTopK, "experts for each token");
  }

  void operator()(const op::Experts& op) const {
    need_matrices({op.in, op.out});
    need_weights({op.routed.gate_up, op.routed.down, op.shared.gate_up, op.shared.down});
    need_at_most(op.count, kMaxExperts, "experts");
  }

  void operator()(const op::GqaAttention& op) const { check_shape(program, limits, op); }
  void operator()(const op::MlaAttention& op) const { check_shape(program, limits, op); }
  void operator()(const op::CompressedAttention& op) const { check_shape(program, limits, op); }
  void operator()(const op::Indexer& op) const { check_indexer(program, limits, op); }
  void operator()(const op::CompressedIndexer& op) const {
    check_shape(program, op.keys);
    check_indexer(program, limits, op);
  }

  void operator()(const op::Sample& op) const {
    if (op.vocab_size <= kMaxVocabSize) return;
    fail_input("CUDA sampling takes a vocabulary of at most {} tokens, not {}; use --device cpu",
               kMaxVocabSize, op.vocab_size);
  }

  void operator()(const auto& /*op*/) const {}
};

}  // namespace

void check_ops(const Program& program, const Limits& limits) {
  for (const Op& op : program.ops) {
    try {
      std::visit(ShapeCheck{program, limits}, op.body);
    } catch (const Error& error) {
      fail(error.kind(), "cannot run {} on CUDA: {}", op.name, error.what());
    }
  }
}

}  // namespace lockstep::cuda
