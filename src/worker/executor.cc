#include "worker/executor.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "program/access.h"

namespace lockstep {
namespace {

const Buffer* row_source_of(const Layout& layout, const Program& program, const op::Any& body) {
  // Zero is an ordinary size: a rank without rows skips compute, but never communication.
  if (group_of(body).valid()) return nullptr;
  const Access access = access_of(layout, program, body);
  for (const auto& buffers : {access.writes, access.reads}) {
    for (const BufferId buffer : buffers) {
      if (program[buffer].rows != Rows::kFixed) return &program[buffer];
    }
  }
  return nullptr;
}

bool is_device_initiated_dispatch(const op::Any& body) {
  return std::holds_alternative<op::Dispatch>(body) && uses_peer_memory(body);
}

}  // namespace

Executor::Executor(const Layout& layout, const Program& program, Backend& backend,
                   Transport* transport, PeerLinks* peers, RankPage& page, FaultInjector& injector)
    : layout_(layout),
      program_(program),
      backend_(backend),
      transport_(transport),
      peers_(peers),
      page_(page),
      injector_(injector),
      tickets_(program.ops.size()) {
  for (const Op& op : program.ops) row_source_.push_back(row_source_of(layout, program, op.body));
}

void Executor::launch(const StepShape& shape, Batch& batch) {
  const int32_t most_tokens = layout_.passes().at(shape.pass).max_tokens;
  for (const LaneRows& lane : shape.lanes) LOCKSTEP_CHECK(lane.tokens <= most_tokens);
  injector_.begin_step(shape.step, batch.tokens, shape.pass);
  backend_.begin_step(batch);
  if (shape.graph_bucket != 0) {
    backend_.replay(shape.graph_bucket);
  } else {
    enqueue_pass(shape, batch.extents);
  }
  backend_.end_step();
  injector_.after_launch();
}

void Executor::capture(const StepShape& shape, Batch& padding) {
  const auto enqueue = [&] { enqueue_pass(shape, padding.extents); };
  backend_.begin_step(padding);
  enqueue();
  backend_.capture(shape.graph_bucket, enqueue);
  backend_.end_step();
}

void Executor::enqueue_pass(const StepShape& shape, Extents& extents) {
  const ActivityScope restore(page_.counters, Activity::kBusy);
  const Range pass = program_.pass(shape.pass);
  const auto first = static_cast<int32_t>(pass.begin);
  for (int32_t index = first; index < pass.end; ++index) {
    if (row_source_[index] != nullptr && extents.rows_of(*row_source_[index]) == 0) continue;
    show_activity(shape.step, index, first);
    const op::Any& body = program_.ops[index].body;
    const auto* finish = std::get_if<op::Finish>(&body);
    // A stamp costs a kernel. In a graph the next op's follows at once, if there is a next op.
    const bool unstamped = finish != nullptr && shape.graph_bucket != 0 && index + 1 < pass.end;
    if (!unstamped) backend_.enqueue(index);
    injector_.after_op(index, backend_);
    if (finish != nullptr) finish_communication(finish->start, shape);
    if (group_of(body).valid()) begin_communication(index, shape, extents);
  }
}

void Executor::begin_communication(int32_t index, const StepShape& shape, Extents& extents) {
  const op::Any& body = program_.ops[index].body;
  if (exchange_of(body) != nullptr && uses_peer_memory(body)) {
    const ExchangeBuffers buffers = resolve(index, shape);
    return is_device_initiated_dispatch(body) ? peers_->send(index, buffers)
                                              : peers_->combine(index, buffers);
  }
  for (const op::Start& start : collectives_of(body)) {
    Collective collective = resolve(start, shape, counted_);
    injector_.alter(index, collective);
    if (start.peer_memory) {
      peers_->all_reduce(index, collective);
    } else if (start.pattern == op::Pattern::kCounts) {
      transport_->finish(transport_->start(collective));
      read_counts(start, extents);
    } else {
      tickets_[index].push_back(transport_->start(collective));
    }
  }
}

void Executor::finish_communication(int32_t start, const StepShape& shape) {
  if (is_device_initiated_dispatch(program_.ops[start].body)) {
    peers_->receive(start, resolve(start, shape));
  }
  for (const Transport::Ticket ticket : tickets_[start]) transport_->finish(ticket);
  tickets_[start].clear();
}

void Executor::read_counts(const op::Start& start, Extents& extents) {
  const ActivityScope waiting(page_.counters, Activity::kIdle);
  const auto total = [this](BufferId buffer, std::vector<int32_t>& counts) {
    counts.resize(program_[buffer].cols);
    backend_.read({buffer, 0, 1, std::ssize(counts)}, counts.data());
    return std::accumulate(counts.begin(), counts.end(), 0);
  };
  extents.sent = total(start.in, counted_.sent);
  extents.received = total(start.out, counted_.received);
  transport_->check();  // A failed exchange leaves garbage.
  LOCKSTEP_CHECK(extents.received >= 0 && extents.received <= extents.stage_tokens);
}

// The driver spins when its queue is full, and that must not pass for work.
void Executor::show_activity(int64_t step, int32_t op, int32_t first_op) {
  constexpr int32_t kFarAhead = 128;
  const int32_t on_device = std::max(page_.progress.op.load(), first_op);
  const bool ahead = page_.progress.step != step || op - on_device > kFarAhead;
  page_.counters.activity.store(ahead ? Activity::kIdle : Activity::kBusy,
                                std::memory_order_relaxed);
}

Collective Executor::resolve(const op::Start& start, const StepShape& shape,
                             const RowCounts& counted) const {
  CollectiveSizes sizes = collective_sizes(layout_, program_, start, shape, counted);
  const DType dtype = program_[start.in].dtype;
  const auto address = [&](BufferId buffer, int64_t offset) -> std::byte* {
    if (!buffer.valid()) return nullptr;
    return static_cast<std::byte*>(backend_.address(buffer)) + offset * size_of(dtype);
  };
  return {.pattern = start.pattern,
          .group = start.group,
          .dtype = dtype,
          .counts = std::move(sizes.counts),
          .in = address(start.in, sizes.in_offset),
          .out = address(start.out, sizes.out_offset),
          .arrivals = std::move(sizes.arrivals)};
}

ExchangeBuffers Executor::resolve(int32_t index, const StepShape& shape) const {
  const op::Any& body = program_.ops[index].body;
  const int64_t first_row = share_of(layout_, program_.rank, shape).begin;
  const auto own = [&](BufferId id) {
    return static_cast<std::byte*>(backend_.address(id)) + first_row * program_[id].row_bytes();
  };
  ExchangeBuffers buffers;
  if (const auto* dispatch = std::get_if<op::Dispatch>(&body)) {
    buffers = {.in = own(dispatch->in.values),
               .experts = own(dispatch->in.experts),
               .weights = own(dispatch->in.weights),
               .received = backend_.address(dispatch->out.values),
               .received_experts = backend_.address(dispatch->out.experts),
               .received_weights = backend_.address(dispatch->out.weights),
               .fp8 = dispatch->fp8};
  } else {
    const auto& combine = std::get<op::Combine>(body);
    buffers = {.experts = own(combine.sent_experts),
               .out = own(combine.out),
               .received_experts = backend_.address(combine.received_experts),
               .results = backend_.address(combine.in)};
  }
  for (const RankId member : layout_.groups[group_of(body).value].members) {
    buffers.shares.push_back(static_cast<int32_t>(share_of(layout_, member, shape).size()));
  }
  buffers.lost_to = injector_.lost_to(index);
  return buffers;
}

}  // namespace lockstep
