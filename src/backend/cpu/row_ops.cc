#include <cmath>
#include <cstring>

#include "backend/cpu/ops.h"

// The ops that treat each row on its own. A task takes a run of rows, and is bound by memory.
namespace lockstep::cpu {

void rms_norm(const Context& context, const float* in, BufferId weight, float epsilon, float* out) {
  const int64_t count = context.cols(weight);
  const float* gains = context.row(weight);
  const float mean_square = context.kernels.dot(in, in, count) / static_cast<float>(count);
  const float scale = 1 / std::sqrt(mean_square + epsilon);
  for (int64_t i = 0; i < count; ++i) out[i] = in[i] * scale * gains[i];
}

void run(Context& context, const op::Zero& op) {
  std::memset(context.row(op.out), 0, context.rows(op.out) * context.program[op.out].row_bytes());
}

void prepare(Context& context, const op::Embed& op) {
  context.require_float32({op.out});
  context.require_matrix(op.table);
  context.pack(op.table);  // The output layer may share it.
}

void run(Context& context, const op::Embed& op) {
  const PackedMatrix& table = context.matrix(op.table);
  const int64_t hidden = table.cols();
  context.for_each_row(context.rows(op.out), hidden, [&](int64_t t, int /*thread*/) {
    const Token given = (op.next ? context.batch->next_tokens : context.batch->tokens)[t];
    const Token token = given < 0 ? *context.row<Token>(op.last_tokens, ~given) : given;
    float* out = context.row(op.out, t);
    if (Range{0, table.rows()}.contains(token - op.first_token)) {
      table.widen_row(token - op.first_token, out);
      for (int64_t i = 0; i < hidden; ++i) out[i] *= op.scale;
    } else {
      std::fill_n(out, hidden, 0.0F);
    }
  });
}

void prepare(Context& context, const op::AddNorm& op) {
  context.require_float32({op.in, op.residual, op.weight, op.out});
}

void run(Context& context, const op::AddNorm& op) {
  const int64_t hidden = context.cols(op.out);
  context.for_each_row(context.rows(op.out), hidden, [&, op](int64_t r, int /*thread*/) {
    const float* in = context.row(op.in, r);
    float* residual = context.row(op.residual, r);
    for (int64_t i = 0; i < hidden; ++i) {
      residual[i] = (op.accumulate ? residual[i] : 0) + op.in_scale * in[i];
    }
    rms_norm(context, residual, op.weight, op.epsilon, context.row(op.out, r));
  });
}

void prepare(Context& context, const op::Norm& op) {
  context.require_float32({op.in, op.weight, op.out});
}

void run(Context& context, const op::Norm& op) {
  context.for_each_row(context.rows(op.out), context.cols(op.out), [&](int64_t r, int /*thread*/) {
    rms_norm(context, context.row(op.in, r), op.weight, op.epsilon, context.row(op.out, r));
  });
}

void run(Context& context, const op::PickSamples& op) {
  for (int64_t s = 0; s < context.rows(op.out); ++s) {
    std::memcpy(context.row(op.out, s), context.row(op.in, context.batch->samples[s].token_row),
                context.program[op.out].row_bytes());
  }
}

void run(Context& context, const op::KeepTokens& op) {
  for (int64_t s = 0; s < context.rows(op.in); ++s) {
    const int32_t slot = context.batch->samples[s].slot;
    if (slot >= 0) *context.row<Token>(op.last_tokens, slot) = *context.row<Token>(op.in, s);
  }
}

}  // namespace lockstep::cpu
