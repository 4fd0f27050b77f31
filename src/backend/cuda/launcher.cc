#include "backend/cuda/launcher.h"

#include <algorithm>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/chains.h"
#include "backend/cuda/gemm/linear.h"
#include "backend/cuda/gemm/small/small.h"
#include "backend/cuda/moe/exchange.h"
#include "backend/cuda/moe/experts.h"
#include "backend/cuda/scratch.h"
#include "backend/cuda/sparse/sparse.h"
#include "backend/cuda/streams/streams.h"
#include "backend/cuda/utility.h"
#include "program/memory.h"

namespace lockstep::cuda {
namespace {

constexpr int64_t kCounterBytes = Workspace::kCounters * sizeof(uint32_t);

struct DenseArrays {
  uint16_t* hidden;
  std::byte* quantised;
};

DenseArrays lay_out_mlp(ScratchLayout& layout, const Program& program, const op::Mlp& op,
                        int64_t rows) {
  return {layout.take<uint16_t>(rows * program[op.weights.down].cols),
          layout.take<std::byte>(std::max(quantised_bytes(program, op.weights.gate_up, rows),
                                          quantised_bytes(program, op.weights.down, rows)))};
}

// The weights by which an op multiplies `in` first, if it does and leaves `in` alone.
BufferId multiplier_of(const op::Any& body, BufferId in) {
  const auto of = [&](const auto& op, BufferId weight) {
    return op.in == in && op.out != in ? weight : BufferId{};
  };
  if (const auto* linear = std::get_if<op::Linear>(&body)) return of(*linear, linear->weight);
  if (const auto* mlp = std::get_if<op::Mlp>(&body)) return of(*mlp, mlp->weights.gate_up);
  const auto* experts = std::get_if<op::Experts>(&body);
  return experts != nullptr ? of(*experts, experts->routed.gate_up) : BufferId{};
}

// Whether it is of a kind that comes between a norm and its products, and leaves `normed` alone.
bool passes_by(const op::Any& body, BufferId normed) {
  if (const auto* linear = std::get_if<op::Linear>(&body)) return linear->out != normed;
  if (const auto* dispatch = std::get_if<op::Dispatch>(&body))
    return dispatch->out.values != normed;
  return std::holds_alternative<op::Route>(body) || std::holds_alternative<op::MapExperts>(body);
}

// Whether this op and the next are Linears that one kernel does.
bool begins_pair(const Context& context, int32_t index) {
  const auto ops = std::span(context.program.ops).subspan(index);
  if (ops.size() < 2 || ops[1].micro_batch != ops[0].micro_batch || ops[1].round != ops[0].round) {
    return false;
  }
  const auto* first = std::get_if<op::Linear>(&ops[0].body);
  const auto* second = std::get_if<op::Linear>(&ops[1].body);
  return first != nullptr && second != nullptr && share_a_launch(context, *first, *second);
}

}  // namespace

int64_t Launcher::scratch_bytes(const Program& program) {
  int64_t most = 0;
  for (const Op& op : program.ops) {
    ScratchLayout layout;
    if (const auto* linear = std::get_if<op::Linear>(&op.body)) {
      layout.take<std::byte>(linear_scratch_bytes(program, *linear));
    } else if (const auto* mlp = std::get_if<op::Mlp>(&op.body)) {
      lay_out_mlp(layout, program, *mlp, program[mlp->in].capacity);
    } else if (const auto* route = std::get_if<op::Route>(&op.body)) {
      layout.take<float>(std::max<int64_t>(
          program[route->in].capacity * program[route->weight].capacity, kMaxPartLogits));
    } else if (const auto* experts = std::get_if<op::Experts>(&op.body)) {
      layout.take<std::byte>(ExpertsRun::scratch_bytes(program, *experts));
    }
    most = std::max(most, layout.bytes());
  }
  return most;
}

Launcher::Launcher(const Program& program, SampleResult* samples, int32_t* touched,
                   cudaStream_t stream)
    : workspace_(allocate_device(Workspace::kBytes, "the products' workspace")),
      counters_(allocate_device(kCounterBytes, "the products' workspace")),
      samples_(samples) {
  check(cudaMemsetAsync(counters_.get(), 0, kCounterBytes, stream), "cannot clear GPU memory");
  if (const int64_t bytes = rounded_norm_bytes(program); bytes > 0) {
    rounded_memory_ = allocate_device(bytes, "a norm's output in FP8");
  }
  int32_t* next = touched;
  for (int32_t op = 0; op < std::ssize(program.ops); ++op) {
    if (op == program.pass(program.pass_of(op)).begin) next = touched;
    const Op& own = program.ops[op];
    const bool counts = std::holds_alternative<op::Experts>(own.body);
    if (counts && own.micro_batch == MicroBatch::kSecond) --next;
    touched_.push_back(counts ? next++ : nullptr);
  }
}

template <class Kind>
const Kind* Launcher::held() const {
  return held_ ? std::get_if<Kind>(&held_->program.ops[held_->stamp.op].body) : nullptr;
}

void Launcher::settle() {
  if (!held_) return;
  if (const auto* route = held<op::Route>()) {
    launch_held_route(*route, nullptr);
  } else if (const auto* linear = held<op::Linear>()) {
    run_linear(*held_, *linear, gemm_);
  } else {
    run(*held_, held_mixture_);
  }
  held_.reset();
}

template <class Other>
void Launcher::launch(const Context& context, const Other& op) {
  settle();
  if constexpr (op::Communication<Other>) {
    stamp_op(context);
  } else {
    run(context, op);
  }
}

// A norm's FP8 copy serves the run of products after it. The small ones do not round their input.
void Launcher::track_rounded_norm(const Context& context) {
  const Program& program = context.program;
  const int32_t index = context.stamp.op;
  const BufferId out = output_of_norm(program, program.ops[index].body);
  if (!rounded_ops_.contains(index)) rounded_ = {};
  if (!out.valid() || context.generation != kHopper) return;
  if (context.rows(out) <= kStreamingTileRows && !program.deterministic) return;
  for (int32_t next = index + 1; next < std::ssize(program.ops); ++next) {
    const op::Any& body = program.ops[next].body;
    const BufferId weight = multiplier_of(body, out);
    if (program.ops[next].micro_batch != program.ops[index].micro_batch) break;
    if (!weight.valid() && !passes_by(body, out)) break;
    if (weight.valid() && begins_pair(context, next)) {
      ++next;
      continue;
    }
    if (quantised_bytes(program, weight, 1) == 0) continue;
    const bool dense = !std::holds_alternative<op::Experts>(body);
    if (dense && small::suits(context, weight, context.rows(out))) continue;
    rounded_ = {context.data<void>(out), rounded_memory_.get(),
                program[weight].format.input_scale_format};
    rounded_ops_ = {index + 1, next + 1};
  }
}

void Launcher::launch(Context context) {
  track_rounded_norm(context);
  context.rounded = rounded_;
  context.workspace = {workspace_.get(), reinterpret_cast<uint32_t*>(counters_.get())};
  std::visit([&](const auto& op) { launch(context, op); },
             context.program.ops[context.stamp.op].body);
}

void Launcher::launch(const Context& context, const op::AddNorm& op) {
  const bool fused = held<op::Experts>() != nullptr && held_mixture_.out == op.in &&
                     context.cols(op.in) <= kMaxMixedNormCols;
  if (fused) held_.reset();
  settle();
  run(context, op, fused ? held_mixture_ : ExpertOutputs{});
}

void Launcher::launch(const Context& context, const op::Linear& op) {
  if (const auto* first = held<op::Linear>(); first && held_->stamp.op + 1 == context.stamp.op) {
    run_linears(*held_, *first, op);
    return held_.reset();
  }
  settle();
  if (begins_pair(context, context.stamp.op)) {
    held_.emplace(context);
  } else {
    run_linear(context, op, gemm_);
  }
}

void Launcher::launch(const Context& context, const op::Mlp& op) {
  settle();
  const int rows = context.rows(op.in);
  ScratchLayout layout(context.scratch);
  const auto [hidden, quantised] = lay_out_mlp(layout, context.program, op, rows);
  Product gate_up = product_of(context, context.data<void>(op.in), op.weights.gate_up, hidden,
                               context.cols(op.weights.down), quantised);
  gate_up.limit = op.weights.limit;
  gemm_.run(context, gate_up, rows, Epilogue::kGated);
  gemm_.run(context,
            product_of(context, hidden, op.weights.down, context.data<void>(op.out),
                       context.cols(op.out), quantised),
            rows, Epilogue::kStore);
}

void Launcher::launch(const Context& context, const op::Route& /*op*/) {
  settle();
  held_.emplace(context);
}

void Launcher::launch_held_route(const op::Route& op, ExpertsRun* experts) {
  const Context& context = *held_;
  const int rows = context.rows(op.in);
  const auto count = static_cast<int>(context.program[op.weight].capacity);
  GroupedGemm logits{.epilogue = Epilogue::kStoreFloat,
                     .dense = product_of(context, context.data<void>(op.in), op.weight,
                                         context.scratch, count, nullptr),
                     .dense_rows = rows};
  if (experts == nullptr || !experts->multiply_logits(context, logits)) {
    logits.parts = logit_parts(context, op);
    if (logits.parts > 1) {
      run_streaming(context, logits);
    } else {
      gemm_.run(context, logits.dense, rows, logits.epilogue);
    }
  }
  if (experts == nullptr) return choose_experts(context, op, logits.parts, {});
  choose_experts(context.with(experts->grouping_overlap()), op, logits.parts, experts->grouping());
}

// Each round sees the op's buffers from its own first row on.
void Launcher::launch_in_rounds(const Context& context, const op::Experts& op) {
  constexpr int64_t kAlignedRows = 64;  // So many rows of any buffer are a multiple of 256 bytes.
  settle();
  const int64_t rows = context.rows(op.in);
  const int64_t rounds = ceil_div(rows, op.round_rows);
  std::vector<void*> addresses(context.addresses.begin(), context.addresses.end());
  // The largest goes last, since its count of touched experts is the one that stays.
  for (int64_t index = rounds - 1; index >= 0; --index) {
    const Range part = split(rows, rounds, index, kAlignedRows);
    for (const BufferId id : {op.in, op.experts, op.weights, op.out}) {
      addresses[id.value] =
          context.data<std::byte>(id) + part.begin * context.program[id].row_bytes();
    }
    const auto size = static_cast<int32_t>(part.size());
    const Batch batch{
        .shape_class = context.batch.shape_class,
        .extents = {.tokens = size, .stage_tokens = size, .received = size, .rail_ends = {size}}};
    const Context round{.program = context.program,
                        .limits = context.limits,
                        .batch = batch,
                        .device_batch = context.device_batch,
                        .addresses = addresses,
                        .pages = context.pages,
                        .scratch = context.scratch,
                        .stream = context.stream,
                        .multiprocessors = context.multiprocessors,
                        .generation = context.generation,
                        .stamp = context.stamp,
                        .workspace = context.workspace,
                        .native_fp4 = context.native_fp4,
                        .row_peaks = context.row_peaks};
    const ExpertsRun experts(round, op, touched_[context.stamp.op]);
    group_choices(round.with(experts.grouping_overlap()), experts.grouping());
    experts.multiply(round, gemm_);
    if (!experts.mixes()) run(round, experts.mixture());
  }
}

void Launcher::launch(const Context& context, const op::Experts& op) {
  if (context.rows(op.in) > op.round_rows) return launch_in_rounds(context, op);
  ExpertsRun experts(context, op, touched_[context.stamp.op]);
  const op::Route* route = held<op::Route>();
  if (route != nullptr && route->experts == op.experts &&
      routes_in_one_kernel(context, context.rows(op.in))) {
    launch_held_route(*route, &experts);
  } else {
    settle();
    group_choices(context.with(experts.grouping_overlap()), experts.grouping());
  }
  experts.multiply(context, gemm_);
  if (experts.mixes()) return held_.reset();
  held_.emplace(context);
  held_mixture_ = experts.mixture();
}

void Launcher::launch(const Context& context, const op::Sample& op) {
  settle();
  const int32_t round = context.program.ops[context.stamp.op].round;
  run(context, op,
      round == 0 ? samples_ : context.chains.drafts + (round - 1) * context.rows(op.out));
}

}  // namespace lockstep::cuda
