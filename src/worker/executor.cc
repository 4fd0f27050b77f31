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
                   Transport* transport, RankPage& page, FaultInjector& injector)
    : layout_(layout),
      program_(program),
      backend_(backend),
      transport_(transport),
      page_(page),
      injector_(injector),
      tickets_(program.ops.size()) {
  for (const Op& op : program.ops) row_source_.push_back(row_source_of(layout, program, op.body));
}

void Executor::use_peer_memory(PeerLinks& peers, const PeerPaths& paths) {
  peers_ = &peers;
  if (paths.exchanges()) direct_.emplace(layout_, program_, backend_, paths.exchange_rows);
}

void Executor::launch(const StepShape& shape, Batch& batch) {
  injector_.begin_step(shape.step, batch.tokens);
  backend_.begin_step(batch);
  if (shape.graph_bucket != 0 && can_capture()) {
    backend_.replay(shape.graph_bucket);
  } else {
    enqueue_ops(shape, batch.extents);
  }
  backend_.end_step();
  injector_.after_launch();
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
  const bool direct = direct_ && direct_->serves(shape);
  if (direct) extents.received = extents.stage_tokens;
  for (int32_t index = 0; index < std::ssize(program_.ops); ++index) {
    if (row_source_[index] != nullptr && extents.rows_of(*row_source_[index]) == 0) continue;
    show_activity(shape.step, index);
    if (direct && direct_->role_of(index) != DirectExchange::Role::kUnchanged) {
      exchange_directly(index, shape);
    } else {
      enqueue_op(index, shape, extents);
    }
  }
}

void Executor::enqueue_op(int32_t index, const StepShape& shape, Extents& extents) {
  const op::Any& body = program_.ops[index].body;
  const auto* finish = std::get_if<op::Finish>(&body);
  // A stamp costs a kernel. In a graph the next op's follows at once, if there is a next op.
  const bool passes = finish != nullptr && shape.graph_bucket != 0 && can_capture() &&
                      index + 1 < std::ssize(program_.ops);
  if (!passes) backend_.enqueue(index);
  injector_.after_op(index, backend_);
  if (const auto* started = std::get_if<op::Start>(&body)) {
    Collective sized = collective(*started, shape, traffic_);
    injector_.alter(index, sized);
    tickets_[index] = start(index, sized);
  } else if (finish != nullptr) {
    transport_->finish(tickets_[finish->start]);
    const auto& finished = std::get<op::Start>(program_.ops[finish->start].body);
    if (finished.pattern == op::Pattern::kCounts) read_counts(finished, extents);
  }
}

void Executor::exchange_directly(int32_t index, const StepShape& shape) {
  using enum DirectExchange::Role;
  const DirectExchange::Role role = direct_->role_of(index);
  if (role != kLeftOut) backend_.enqueue(index);
  injector_.after_op(index, backend_);
  if (role == kLeftOut) return;
  const DirectExchange::Layer& layer = direct_->layer_of(index);
  RoutedRows rows = direct_->rows_of(layer, shape);
  Collective altered;
  injector_.alter(index, altered);
  rows.lost_to = altered.lost_to;
  if (role == kSend) peers_->send(layer.dispatch, rows);
  if (role == kReceive) peers_->receive(layer.dispatch, rows);
  if (role == kCombine) peers_->combine(layer.combine, rows);
}

Transport::Ticket Executor::start(int32_t index, const Collective& collective) const {
  if (peers_ == nullptr || !peers_->can_sum(collective)) return transport_->start(collective);
  peers_->all_reduce(index, collective);
  return 0;  // NCCL has nothing to finish either.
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
