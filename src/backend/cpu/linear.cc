#include "backend/cpu/ops.h"

namespace lockstep::cpu {

int64_t task_outputs(const Context& context, int64_t outputs) {
  // Four panels fill the widest tile. Take fewer only if threads would otherwise idle.
  int64_t width = 4 * context.kernels.panel;
  while (width > context.kernels.panel && ceil_div(outputs, width) < context.pool.threads()) {
    width /= 2;
  }
  return width;
}

void multiply(const Context& context, const InRows& in, const PackedMatrix& weight,
              const OutRows& out) {
  const int64_t row_pieces = ceil_div(in.count, kTaskRows);
  const int64_t width = task_outputs(context, row_pieces * weight.rows());
  context.pool.run(ceil_div(weight.rows(), width) * row_pieces, [&](int64_t task, int /*thread*/) {
    const Range rows = piece(in.count, kTaskRows, task % row_pieces);
    const Range outputs = piece(weight.rows(), width, task / row_pieces);
    context.kernels.multiply(in.slice(rows.begin, rows.size()), weight.panels(0, outputs),
                             {out[rows.begin] + outputs.begin, out.stride}, /*add=*/false);
  });
}

void prepare(Context& context, const op::Linear& op) {
  context.require_float32({op.in, op.out});
  context.pack(op.weight);
}

void run(Context& context, const op::Linear& op) {
  multiply(context, context.in(op.in), context.matrix(op.weight), context.out(op.out));
}

}  // namespace lockstep::cpu
