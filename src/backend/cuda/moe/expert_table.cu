// The ops of a placement table. Mapping gives a thread one choice, and is bound by the latency of
// two reads of the table. Moving an expert is a few copies.
#include "backend/cuda/launch.cuh"
#include "backend/cuda/moe/exchange.h"
#include "backend/cuda/utility.h"
#include "program/expert_parts.h"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 256;
constexpr const char* kFailure = "cannot move an expert";

struct Mapping {
  int32_t* experts;
  const int32_t* table;
  uint32_t* loads;
  int choices;
  int top_k;
};

__global__ void map_choices(Mapping mapping, op::MapExperts op, Stamp stamp) {
  enter_op(stamp);
  const int choice = blockIdx.x * kThreads + threadIdx.x;
  if (choice >= mapping.choices) return;
  const int32_t logical = mapping.experts[choice];
  const int32_t physical =
      replica_of(mapping.table, op.expert_count, logical, choice / mapping.top_k + op.first_turn);
  mapping.experts[choice] = physical;
  if (mapping.loads == nullptr) return;
  atomicAdd(mapping.loads + logical, 1);
  const int64_t rank = part_with(mapping.table[op.expert_count], op.ranks, physical);
  atomicAdd(mapping.loads + op.expert_count + rank, 1);
}

template <class T>
T* row_of(const Context& context, BufferId buffer, int64_t row) {
  return buffer.valid() ? context.data<T>(buffer) + row * context.cols(buffer) : nullptr;
}

std::byte* weights_of(const Context& context, const ExpertPart& part) {
  return context.data<std::byte>(part.buffer) +
         part.rows.begin * context.program[part.buffer].row_bytes();
}

void enqueue_copy(const Context& context, void* to, const void* from, int64_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, context.stream), kFailure);
}

}  // namespace

void run(const Context& context, const op::MapExperts& op) {
  const Mapping mapping{.experts = context.data<int32_t>(op.experts),
                        .table = row_of<int32_t>(context, op.table, op.layer),
                        .loads = row_of<uint32_t>(context, op.loads, op.layer),
                        .choices = context.rows(op.experts) * context.cols(op.experts),
                        .top_k = context.cols(op.experts)};
  launch(context, map_choices, {dim3(ceil_div(mapping.choices, kThreads)), dim3(kThreads)}, mapping,
         op, context.stamp);
}

void run(const Context& context, const op::ExportExpert& op) {
  stamp_op(context);
  const ExpertMove& move = context.batch.move.value();
  for (const ExpertPart& part : moved_parts(context.program, op.held, move, &ExpertCopy::from)) {
    enqueue_copy(context, context.data<std::byte>(op.out) + part.bytes.begin,
                 weights_of(context, part), part.bytes.size());
  }
}

void run(const Context& context, const op::ImportExpert& op) {
  stamp_op(context);
  const ExpertMove& move = context.batch.move.value();
  if (!is_in(op.held, move)) return;
  for (const ExpertPart& part : moved_parts(context.program, op.held, move, &ExpertCopy::to)) {
    enqueue_copy(context, weights_of(context, part),
                 context.data<std::byte>(op.in) + part.bytes.begin, part.bytes.size());
  }
  // CUDA has read pageable memory by the time that the call returns.
  const std::vector<int32_t> table = replica_table(move.placement, op.expert_count);
  enqueue_copy(context, row_of<int32_t>(context, op.table, move.layer - op.held.first_layer),
               table.data(), context.program[op.table].row_bytes());
}

}  // namespace lockstep::cuda
