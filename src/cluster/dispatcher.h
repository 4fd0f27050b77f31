#pragma once

#include <functional>
#include <map>
#include <optional>
#include <unordered_map>

#include "cluster/mailbox.h"
#include "control/rank_messages.h"
#include "sched/scheduler.h"

namespace lockstep {

// Sees the steps of a cell, on the leader's thread. Either function may be empty.
struct StepObserver {
  std::function<void(const StepPlan&)> on_plan;
  std::function<void(const StepDone&)> on_done;
};

// Carries requests from the mailbox to the scheduler, and their updates back to their sinks.
class Dispatcher {
 public:
  // `mailbox` outlives it.
  Dispatcher(Mailbox& mailbox, StepObserver observer)
      : mailbox_(mailbox), observer_(std::move(observer)) {}

  // Until this, requests wait.
  void open(const Layout& layout, uint32_t epoch, int32_t pages);
  // Ends every request, now and later, with `reason`.
  void close(const std::string& reason);

  void read_mail();
  void on_step_done(StepDone done);
  std::optional<StepPlan> plan();
  void deliver_updates();

  bool waiting_for_ranks() const { return scheduler_ && scheduler_->steps_in_flight() > 0; }
  int64_t last_step() const { return last_step_; }

 private:
  void schedule(RequestId id, Request request);
  void cancel(RequestId id);
  void deliver(RequestUpdate update);

  Mailbox& mailbox_;
  StepObserver observer_;
  std::optional<Scheduler> scheduler_;
  std::map<RequestId, Request> early_;
  std::unordered_map<RequestId, Engine::Sink> sinks_;
  int64_t last_step_ = 0;
};

}  // namespace lockstep
