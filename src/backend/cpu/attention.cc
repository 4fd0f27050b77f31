#include "backend/cpu/ops.h"
#include "backend/cpu/paged_attention.h"
#include "backend/cpu/planes.h"
#include "backend/cpu/rotation.h"

// op::GqaAttention and op::MlaAttention: norms, rotation and the cache write, then
// paged_attention.cc. MLA always absorbs kv_up, into the queries before and the outputs after.
//   Tasks: a run of tokens when storing, and one head when absorbing.
//   Bound: reading kv_up when decoding, and arithmetic for prompts.
namespace lockstep::cpu {
namespace {

// Absorbed queries are several times the size of the hidden state, so only this many tokens' worth
// exist at once.
constexpr int64_t kAbsorbedTokens = 2 * kTaskRows;

PagedAttention core_of(const op::GqaAttention& op) {
  return {.cache = op.cache,
          .heads = op.heads,
          .kv_heads = op.kv_heads,
          .key_dim = op.head_dim,
          .value_dim = op.head_dim,
          .value_column = op.kv_heads * op.head_dim,
          .softmax_scale = op.softmax_scale};
}

PagedAttention core_of(const op::MlaAttention& op) {
  return {.cache = op.cache,
          .rope_cache = op.rope_cache,
          .heads = op.heads,
          .kv_heads = 1,
          .key_dim = op.latent_dim + op.rope_dim,
          .value_dim = op.latent_dim,
          .softmax_scale = op.softmax_scale,
          .selection = op.selection};
}

int64_t absorbed_cols(const op::MlaAttention& op) {
  return op.heads * (op.latent_dim + op.rope_dim);
}

// Takes each head's query into the space of the latent, attends there, and brings the result back.
void attend_absorbed(const Context& context, const op::MlaAttention& op, Range tokens) {
  const Memory& kv_up = context.memory[op.kv_up.value];
  const int64_t cols = absorbed_cols(op);
  const int64_t key_dim = op.latent_dim + op.rope_dim;
  float* absorbed = context.op_scratch.get<FloatArray>(0, kAbsorbedTokens * cols).data;

  context.pool.run(op.heads, [&](int64_t h, int /*thread*/) {
    const InRows queries{context.row(op.q, tokens.begin) + h * (op.nope_dim + op.rope_dim),
                         context.cols(op.q), tokens.size()};
    const OutRows out{absorbed + h * key_dim, cols};
    kv_up.absorbed_keys->multiply(queries, h, {0, op.latent_dim}, out);
    for (int64_t t = 0; t < tokens.size(); ++t) {
      std::copy_n(queries[t] + op.nope_dim, op.rope_dim, out[t] + op.latent_dim);
    }
  });
  PagedAttention core = core_of(op);
  core.tokens = tokens;
  core.queries = {absorbed, cols, tokens.size()};
  core.out = {absorbed, cols};
  run(context, core);
  context.pool.run(op.heads, [&](int64_t h, int /*thread*/) {
    kv_up.absorbed_values->multiply(
        {absorbed + h * key_dim, cols, tokens.size()}, h, {0, op.value_dim},
        {context.row(op.out, tokens.begin) + h * op.value_dim, context.cols(op.out)});
  });
}

}  // namespace

void prepare(Context& context, const op::GqaAttention& op) {
  context.require_float32({op.qkv, op.q_norm, op.k_norm, op.rope.frequencies, op.out});
  context.thread_scratch.reserve<Rotation>(context, op.rope);
  prepare(context, core_of(op));
}

void run(Context& context, const op::GqaAttention& op) {
  const int64_t tokens = context.rows(op.out);
  context.for_each_row(tokens, 4 * context.cols(op.qkv), [&](int64_t t, int thread) {
    const Rotation rotation = Rotation::of(context, op.rope, t, thread);
    float* qkv = context.row(op.qkv, t);
    for (int64_t h = 0; h < op.heads + op.kv_heads; ++h) {
      float* head = qkv + h * op.head_dim;
      const BufferId norm = h < op.heads ? op.q_norm : op.k_norm;
      if (norm.valid()) rms_norm(context, head, norm, op.epsilon, head);
      rotation.apply(head);
    }
    store_in_cache(context, op.cache, t, qkv + op.heads * op.head_dim);
  });
  PagedAttention core = core_of(op);
  core.tokens = {0, tokens};
  core.queries = context.in(op.qkv);
  core.out = context.out(op.out);
  run(context, core);
}

void prepare(Context& context, const op::MlaAttention& op) {
  context.require_float32({op.q, op.kv, op.kv_norm, op.rope.frequencies, op.out});
  context.require_matrix(op.kv_up);
  context.thread_scratch.reserve<Rotation>(context, op.rope);
  context.op_scratch.reserve<FloatArray>(kAbsorbedTokens * absorbed_cols(op));
  prepare(context, core_of(op));
  Memory& memory = context.memory[op.kv_up.value];
  const Packing packing{context.program[op.kv_up].dtype};
  memory.absorbed_keys.emplace(context.kernels, packing, op.heads, op.latent_dim, op.nope_dim);
  memory.absorbed_values.emplace(context.kernels, packing, op.heads, op.value_dim, op.latent_dim);
}

void finish_loading(Context& context, const op::MlaAttention& op) {
  Memory& memory = context.memory[op.kv_up.value];
  if (memory.plain.data() == nullptr) return;  // It has been absorbed already.
  PackedMatrix& keys = *memory.absorbed_keys;
  PackedMatrix& values = *memory.absorbed_values;
  context.pool.run(op.heads, [&](int64_t h, int /*thread*/) {
    const auto row = [&](int64_t r) {
      return context.row<std::byte>(op.kv_up, h * (op.nope_dim + op.value_dim) + r);
    };
    keys.set({h * op.latent_dim, (h + 1) * op.latent_dim}, op.nope_dim, row(0), 1, op.latent_dim);
    values.set({h * op.value_dim, (h + 1) * op.value_dim}, op.latent_dim, row(op.nope_dim),
               op.latent_dim);
  });
  memory.plain = {};
}

void run(Context& context, const op::MlaAttention& op) {
  const int64_t tokens = context.rows(op.out);
  context.for_each_row(tokens, context.cols(op.q), [&](int64_t t, int thread) {
    const Rotation rotation = Rotation::of(context, op.rope, t, thread);
    for (int64_t h = 0; h < op.heads; ++h) {
      rotation.apply(context.row(op.q, t) + h * (op.nope_dim + op.rope_dim) + op.nope_dim);
    }
    float* latent = context.row(op.kv, t) + op.kv_column;
    rms_norm(context, latent, op.kv_norm, op.epsilon, latent);
    rotation.apply(latent + op.latent_dim);
    store_in_cache(context, op.cache, t, latent);
    if (op.rope_cache.valid()) store_in_cache(context, op.rope_cache, t, latent + op.latent_dim);
  });
  for (int64_t i = 0; i * kAbsorbedTokens < tokens; ++i) {
    attend_absorbed(context, op, piece(tokens, kAbsorbedTokens, i));
  }
}

}  // namespace lockstep::cpu
