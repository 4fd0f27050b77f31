#include "backend/cpu/ops.h"

// op::Linear, and the division of any dense product among threads.
//   Tasks: a run of input rows by one to four panels of weights.
//   Bound: reading the weights when decoding, and arithmetic for prompts.
namespace lockstep::cpu {
namespace {

int64_t rounded_stride(const PackedMatrix& weight) {
  return ceil_div(weight.cols(), weight.narrow()->group_cols) * weight.narrow()->input_floats;
}

}  // namespace

int64_t task_outputs(const Context& context, const PackedMatrix& weight, int64_t outputs) {
  // Four panels fill the widest tile. Take fewer only if threads would otherwise idle.
  int64_t width = 4 * weight.panel();
  while (width > weight.panel() && ceil_div(outputs, width) < context.pool.threads()) width /= 2;
  return width;
}

void prepare_product(Context& context, BufferId in, BufferId weight, int64_t matrices) {
  const PackedMatrix& packed = context.pack(weight, matrices);
  if (!packed.narrow()) return;
  context.rounded_inputs.reserve<FloatArray>(context.program[in].capacity * rounded_stride(packed));
}

InRows rounded_for(const Context& context, const InRows& in, const PackedMatrix& weight) {
  if (!weight.narrow()) return in;
  const int64_t stride = rounded_stride(weight);
  const OutRows out{context.rounded_inputs.get<FloatArray>(0, in.count * stride).data, stride};
  context.for_each_row(in.count, weight.cols(), [&](int64_t r, int /*thread*/) {
    weight.narrow()->round(in[r], weight.cols(), out[r]);
  });
  return {out.data, out.stride, in.count};
}

void multiply(const Context& context, const InRows& in, const PackedMatrix& weight,
              const OutRows& out) {
  const InRows inputs = rounded_for(context, in, weight);
  const int64_t row_pieces = ceil_div(in.count, kTaskRows);
  const int64_t width = task_outputs(context, weight, row_pieces * weight.rows());
  context.pool.run(ceil_div(weight.rows(), width) * row_pieces, [&](int64_t task, int /*thread*/) {
    const Range rows = piece(in.count, kTaskRows, task % row_pieces);
    const Range outputs = piece(weight.rows(), width, task / row_pieces);
    weight.multiply(inputs.slice(rows.begin, rows.size()), 0, outputs,
                    {out[rows.begin] + outputs.begin, out.stride});
  });
}

void prepare(Context& context, const op::Linear& op) {
  context.require_float32({op.in, op.out});
  prepare_product(context, op.in, op.weight);
}

void run(Context& context, const op::Linear& op) {
  multiply(context, context.in(op.in), context.matrix(op.weight), context.out(op.out));
}

}  // namespace lockstep::cpu
