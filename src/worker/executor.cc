#include "worker/executor.h"

#include <numeric>

#include "base/error.h"
#include "program/access.h"

namespace lockstep {
namespace {

const Buffer* row_source_of(const Layout& layout, const Program& program, const op::Any& body) {
  // Zero is an ordinary size: a rank without rows skips compute, but never communication.
  if (std::holds_alternative<op::Start>(body)) return nullptr;
  const Access access = access_of(layout, program, body);
  for (const auto& buffers : {access.writes, access.reads}) {
    for (const BufferId buffer : buffers) {
      if (program[buffer].rows != Rows::kFixed) return &program[buffer];
    }
  }
  return nullptr;
}

}  // namespace

Executor::Executor(const Layout& layout, const Program& program, Backend& backend,
                   Transport* transport, RankPage& page, Saboteur& saboteur)
    : layout_(layout),
      program_(program),
      backend_(backend),
      transport_(transport),
      page_(page),
      saboteur_(saboteur),
      tickets_(program.ops.size()) {
  for (const Op& op : program.ops) row_source_.push_back(row_source_of(layout, program, op.body));
}

void Executor::launch(const StepShape& shape, Batch& batch) {
  saboteur_.begin_step(shape.step, batch.tokens);
  backend_.begin_step(batch);
  if (shape.graph_bucket != 0) {
    backend_.replay(shape.graph_bucket);
  } else {
    enqueue_ops(shape, batch.extents);
  }
  backend_.end_step();
  saboteur_.after_launch();
}

void Executor::capture(const StepShape& shape, Batch& padding) {
  const auto enqueue = [&] { enqueue_ops(shape, padding.extents); };
  backend_.begin_step(padding);
  enqueue();
  backend_.capture(shape.graph_bucket, enqueue);
  backend_.end_step();
}

void Executor::enqueue_ops(const StepShape& shape, Extents& extents) {
  const ActivityScope restore(page_.vitals, Activity::kBusy);
  for (int32_t index = 0; index < std::ssize(program_.ops); ++index) {
    if (row_source_[index] != nullptr && extents.rows_of(*row_source_[index]) == 0) continue;
    show_activity(shape.step, index);
    backend_.enqueue(index);
    saboteur_.after_op(index, backend_);
    const op::Any& body = program_.ops[index].body;
    if (const auto* start = std::get_if<op::Start>(&body)) {
      Collective sized = collective(*start, shape, traffic_);
      saboteur_.alter(index, sized);
      tickets_[index] = transport_->start(sized);
    } else if (const auto* finish = std::get_if<op::Finish>(&body)) {
      transport_->finish(tickets_[finish->start]);
      const auto& finished = std::get<op::Start>(program_.ops[finish->start].body);
      if (finished.pattern == op::Pattern::kCounts) read_counts(finished, extents);
    }
  }
}

// The driver spins when its queue is full, and that must not pass for work.
void Executor::show_activity(int64_t step, int32_t op) {
  constexpr int32_t kFarAhead = 128;
  const bool ahead = page_.progress.step != step || op - page_.progress.op > kFarAhead;
  page_.vitals.activity.store(ahead ? Activity::kIdle : Activity::kBusy, std::memory_order_relaxed);
}

void Executor::read_counts(const op::Start& start, Extents& extents) {
  const ActivityScope waiting(page_.vitals, Activity::kIdle);
  const auto total = [this](BufferId buffer, std::vector<int32_t>& counts) {
    counts.resize(program_[buffer].cols);
    backend_.read({buffer, 0, 1, std::ssize(counts)}, counts.data());
    return std::accumulate(counts.begin(), counts.end(), 0);
  };
  extents.sent = total(start.in, traffic_.sent);
  extents.received = total(start.out, traffic_.received);
  transport_->check();  // A failed exchange leaves garbage.
  LOCKSTEP_CHECK(extents.received >= 0 && extents.received <= extents.stage_tokens);
}

Collective Executor::collective(const op::Start& start, const StepShape& shape,
                                const Traffic& traffic) const {
  Exchange exchange = exchange_of(layout_, program_, start, shape, traffic);
  const DType dtype = program_[start.in].dtype;
  const auto address = [&](BufferId buffer, int64_t offset) -> std::byte* {
    if (!buffer.valid()) return nullptr;
    return static_cast<std::byte*>(backend_.address(buffer)) + offset * size_of(dtype);
  };
  return {.pattern = start.pattern,
          .group = start.group,
          .dtype = dtype,
          .counts = std::move(exchange.counts),
          .in = address(start.in, exchange.in_offset),
          .out = address(start.out, exchange.out_offset),
          .arrivals = std::move(exchange.arrivals)};
}

}  // namespace lockstep
