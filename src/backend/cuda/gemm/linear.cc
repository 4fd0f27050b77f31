#include "backend/cuda/gemm/linear.h"

#include <array>

#include "backend/cuda/gemm/small/small.h"
#include "backend/cuda/rowwise.h"
#include "backend/cuda/scratch.h"

namespace lockstep::cuda {
namespace {

struct Grouping {
  int groups;
  int out_cols;      // Of one group.
  bool own_weights;  // Whether there are several groups, each with its own rows of the weight.

  Grouping(const Program& program, const op::Linear& op)
      : groups(static_cast<int>(program[op.in].cols / program[op.weight].cols)),
        out_cols(static_cast<int>(program[op.out].cols / groups)),
        own_weights(groups > 1 && out_cols != program[op.weight].capacity) {}
};

struct LinearArrays {
  std::byte* quantised;
  float* terms = nullptr;  // If it accumulates.
  // One group's columns, for kernels that take only whole rows.
  std::byte* in = nullptr;
  std::byte* out = nullptr;

  LinearArrays(ScratchLayout& layout, const Program& program, const op::Linear& op, int64_t rows) {
    const Grouping shape(program, op);
    quantised = layout.take<std::byte>(quantised_bytes(program, op.weight, rows * shape.groups));
    if (op.accumulate) terms = layout.take<float>(rows * shape.out_cols);
    if (!shape.own_weights) return;
    in = layout.take<std::byte>(rows * program[op.in].row_bytes() / shape.groups);
    out = layout.take<std::byte>(rows * program[op.out].row_bytes() / shape.groups);
  }
};

Epilogue epilogue_of(const Program& program, const op::Linear& op) {
  return program[op.out].dtype == DType::kF32 ? Epilogue::kStoreFloat : Epilogue::kStore;
}

std::array<GroupedGemm, 2> gemms_of(const Context& context, const op::Linear& first,
                                    const op::Linear& second) {
  const auto gemm_of = [&](const op::Linear& op) -> GroupedGemm {
    return {.epilogue = epilogue_of(context.program, op),
            .dense = product_of(context, context.data<void>(op.in), op.weight,
                                context.data<void>(op.out), context.cols(op.out), nullptr),
            .dense_rows = context.rows(op.in)};
  };
  return {gemm_of(first), gemm_of(second)};
}

// Whether DenseGemm's kernel for it takes Product::slices. None of its work items may span two.
bool takes_slices(const Context& context, const Product& product, int rows) {
  constexpr int kWidestItem = 256;
  if (product.n / product.slices % kWidestItem != 0) return false;
  const GroupedGemm gemm{.dense = product, .dense_rows = rows};
  if (small::suits(context, {&gemm, 1})) return true;
  if (product.format == Format::kFp8 && context.generation == kHopper) {
    return product.k % kScaleCols == 0;
  }
  return (product.format == Format::kBf16 || is_regular_fp8(product.format)) &&
         !context.program.deterministic && streams_weights(rows, int64_t{product.n} * product.k);
}

void run_group_by_group(const Context& context, const op::Linear& op, const Product& whole,
                        const LinearArrays& arrays, Epilogue epilogue, DenseGemm& gemm) {
  const Program& program = context.program;
  const int rows = context.rows(op.in);
  const int64_t in_bytes = program[op.in].row_bytes() / whole.slices;
  const int64_t out_bytes = program[op.out].row_bytes() / whole.slices;
  const auto copy = [&](void* to, int64_t to_stride, const void* from, int64_t from_stride,
                        int64_t bytes) {
    check(cudaMemcpy2DAsync(to, to_stride, from, from_stride, bytes, rows, cudaMemcpyDeviceToDevice,
                            context.stream),
          "cannot copy on the GPU");
  };
  for (int group = 0; group < whole.slices; ++group) {
    Product part = product_of(context, arrays.in, op.weight, arrays.out, whole.n / whole.slices,
                              arrays.quantised);
    const int first_row = group * part.n;
    part.weights = context.data<std::byte>(op.weight) + first_row * program[op.weight].row_bytes();
    if (part.scales.values != nullptr) part.scales.values = part.scales.of_row(first_row);
    copy(arrays.in, in_bytes, context.data<std::byte>(op.in) + group * in_bytes,
         program[op.in].row_bytes(), in_bytes);
    gemm.run(context, part, rows, epilogue);
    copy(context.data<std::byte>(op.out) + group * out_bytes, program[op.out].row_bytes(),
         arrays.out, out_bytes, out_bytes);
  }
}

}  // namespace

int64_t linear_scratch_bytes(const Program& program, const op::Linear& op) {
  ScratchLayout layout;
  LinearArrays(layout, program, op, program[op.in].capacity);
  return layout.bytes();
}

void run_linear(const Context& context, const op::Linear& op, DenseGemm& gemm) {
  const Grouping shape(context.program, op);
  const int rows = context.rows(op.in);
  const Epilogue epilogue = epilogue_of(context.program, op);
  ScratchLayout layout(context.scratch);
  const LinearArrays arrays(layout, context.program, op, rows);
  Product product =
      product_of(context, context.data<void>(op.in), op.weight, context.data<void>(op.out),
                 shape.own_weights ? context.cols(op.out) : shape.out_cols, arrays.quantised);
  if (op.accumulate) {
    product.out = arrays.terms;
    gemm.run(context, product, rows, epilogue);
    return add_to(context, op.out, arrays.terms);
  }
  if (shape.groups > 1) product.rounded = nullptr;
  // Groups that share their weights are simply more rows.
  if (!shape.own_weights) return gemm.run(context, product, rows * shape.groups, epilogue);
  product.slices = shape.groups;
  if (takes_slices(context, product, rows)) return gemm.run(context, product, rows, epilogue);
  run_group_by_group(context, op, product, arrays, epilogue, gemm);
}

bool share_a_launch(const Context& context, const op::Linear& first, const op::Linear& second) {
  const auto is_plain = [&](const op::Linear& op) {
    return !op.accumulate && op.out != op.in && Grouping(context.program, op).groups == 1;
  };
  return first.in == second.in && first.out != second.out && is_plain(first) && is_plain(second) &&
         small::suits(context, gemms_of(context, first, second));
}

void run_linears(const Context& context, const op::Linear& first, const op::Linear& second) {
  small::run(context, gemms_of(context, first, second));
}

}  // namespace lockstep::cuda
