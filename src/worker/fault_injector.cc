#include "worker/fault_injector.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <thread>

namespace lockstep {

using Kind = Injection::Kind;

FaultInjector::FaultInjector(const CellSpec& cell, const Program& program, const Progress& progress)
    : progress_(progress), on_gpu_(cell.layout.device == Device::kCuda) {
  for (const Injection& fault : cell.injections) {
    if (fault.rank == program.rank && fault.applies_in(cell.epoch)) {
      (fault.strikes_transfer() ? transfer_faults_ : faults_)
          .push_back({fault, targets_of(fault, program)});
    }
  }
}

void FaultInjector::inject(PendingFault& pending) {
  pending.spent = true;
  pending.armed = false;
  log::warning("injecting the fault {}", pending.fault.text);
  if (pending.fault.kind == Kind::kHang) return hang_for(pending.fault.seconds);
  if (pending.fault.kind == Kind::kDevice) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
  }
  raise(pending.fault.kind == Kind::kCrash    ? SIGKILL
        : pending.fault.kind == Kind::kFreeze ? SIGSTOP
                                              : SIGSEGV);
}

void FaultInjector::begin_phase(Phase phase) {
  phase_ = phase;
  if (phase == Phase::kRehearse || phase == Phase::kLoad || phase == Phase::kReady) return;
  for (PendingFault& pending : faults_) {
    if (pending.fault.phase == phase) inject(pending);
  }
}

void FaultInjector::while_loading(double fraction, size_t blocks) {
  for (PendingFault& pending : faults_) {
    if (pending.fault.phase != Phase::kLoad) continue;
    if (pending.fault.kind == Kind::kSlow) {
      hang_for(pending.fault.seconds / static_cast<double>(blocks));
    } else if (fraction >= 0.5 && !pending.spent) {
      inject(pending);
    }
  }
}

void FaultInjector::begin_step(int64_t step, std::span<const Token> tokens, int32_t pass) {
  step_ = step;
  pass_ = pass;
  for (PendingFault& pending : faults_) {
    const Injection& fault = pending.fault;
    pending.armed = !pending.spent && fault.phase == phase_ && step >= fault.step &&
                    (fault.token == kNoToken || std::ranges::count(tokens, fault.token) > 0);
  }
}

void FaultInjector::after_op(int32_t op, Backend& backend) {
  for (PendingFault& pending : faults_) {
    if (!pending.is_at(op) || pending.fault.alters_collectives()) continue;
    if (on_gpu_ && pending.fault.kind == Kind::kDevice) {
      // Into every step and graph: the kernel itself knows when its time has come.
      if (phase_ >= Phase::kCapture) backend.enqueue_illegal_access(pending.fault.step);
    } else if (pending.armed && (!on_gpu_ || phase_ == Phase::kRehearse)) {
      inject(pending);
    }
  }
}

bool FaultInjector::alter(int32_t op, Collective& collective) const {
  collective.lost_to = lost_to(op);
  for (const PendingFault& pending : faults_) {
    if (!pending.armed || !pending.is_at(op)) continue;
    const Injection& fault = pending.fault;
    if (step_ != fault.step) continue;
    if (fault.kind == Kind::kSkip) return false;
    if (fault.kind != Kind::kResize) continue;
    for (int64_t& count : collective.counts) count /= 2;
    for (int64_t& count : collective.arrivals) count /= 2;
  }
  return true;
}

std::optional<RankId> FaultInjector::lost_to(int32_t op) const {
  for (const PendingFault& pending : faults_) {
    if (pending.armed && pending.is_at(op) && pending.fault.kind == Kind::kDrop)
      return pending.fault.peer;
  }
  return {};
}

void FaultInjector::after_launch() {
  constexpr double kSecondsToReachTheOp = 2;
  for (PendingFault& pending : faults_) {
    if (!on_gpu_ || !pending.armed || pending.fault.kind > Kind::kHang) continue;
    const Clock::time_point start = Clock::now();
    while ((progress_.step < step_ || progress_.op < pending.ops[pass_]) &&
           seconds_since(start) < kSecondsToReachTheOp) {
      std::this_thread::yield();
    }
    inject(pending);
  }
}

void FaultInjector::while_transferring() {
  ++pieces_;
  for (PendingFault& pending : transfer_faults_) {
    if (pieces_ == pending.fault.step) inject(pending);
  }
}

}  // namespace lockstep
