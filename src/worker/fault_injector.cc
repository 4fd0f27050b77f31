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
      (fault.strikes_transfer() ? transfer_traps_ : traps_)
          .push_back({fault, targets_of(fault, program)});
    }
  }
}

void FaultInjector::spring(Trap& trap) {
  trap.spent = true;
  trap.armed = false;
  log::warning("injecting the fault {}", trap.fault.text);
  if (trap.fault.kind == Kind::kHang) return hang_for(trap.fault.seconds);
  if (trap.fault.kind == Kind::kDevice) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
  }
  raise(trap.fault.kind == Kind::kCrash    ? SIGKILL
        : trap.fault.kind == Kind::kFreeze ? SIGSTOP
                                           : SIGSEGV);
}

void FaultInjector::begin_phase(Phase phase) {
  phase_ = phase;
  if (phase == Phase::kRehearse || phase == Phase::kLoad || phase == Phase::kReady) return;
  for (Trap& trap : traps_) {
    if (trap.fault.phase == phase) spring(trap);
  }
}

void FaultInjector::while_loading(double fraction, size_t blocks) {
  for (Trap& trap : traps_) {
    if (trap.fault.phase != Phase::kLoad) continue;
    if (trap.fault.kind == Kind::kSlow) {
      hang_for(trap.fault.seconds / static_cast<double>(blocks));
    } else if (fraction >= 0.5 && !trap.spent) {
      spring(trap);
    }
  }
}

void FaultInjector::begin_step(int64_t step, std::span<const Token> tokens, int32_t pass) {
  step_ = step;
  pass_ = pass;
  for (Trap& trap : traps_) {
    const Injection& fault = trap.fault;
    trap.armed = !trap.spent && fault.phase == phase_ && step >= fault.step &&
                 (fault.token == kNoToken || std::ranges::count(tokens, fault.token) > 0);
  }
}

void FaultInjector::after_op(int32_t op, Backend& backend) {
  for (Trap& trap : traps_) {
    if (!trap.is_at(op) || trap.fault.alters_collectives()) continue;
    if (on_gpu_ && trap.fault.kind == Kind::kDevice) {
      // Into every step and graph: the kernel itself knows when its time has come.
      if (phase_ >= Phase::kCapture) backend.enqueue_illegal_access(trap.fault.step);
    } else if (trap.armed && (!on_gpu_ || phase_ == Phase::kRehearse)) {
      spring(trap);
    }
  }
}

bool FaultInjector::alter(int32_t op, Collective& collective) const {
  collective.lost_to = lost_to(op);
  for (const Trap& trap : traps_) {
    if (!trap.armed || !trap.is_at(op)) continue;
    const Injection& fault = trap.fault;
    if (step_ != fault.step) continue;
    if (fault.kind == Kind::kSkip) return false;
    if (fault.kind != Kind::kResize) continue;
    for (int64_t& count : collective.counts) count /= 2;
    for (int64_t& count : collective.arrivals) count /= 2;
  }
  return true;
}

std::optional<RankId> FaultInjector::lost_to(int32_t op) const {
  for (const Trap& trap : traps_) {
    if (trap.armed && trap.is_at(op) && trap.fault.kind == Kind::kDrop) return trap.fault.peer;
  }
  return {};
}

void FaultInjector::after_launch() {
  constexpr double kSecondsToReachTheOp = 2;
  for (Trap& trap : traps_) {
    if (!on_gpu_ || !trap.armed || trap.fault.kind > Kind::kHang) continue;
    const Clock::time_point start = Clock::now();
    while ((progress_.step < step_ || progress_.op < trap.ops[pass_]) &&
           seconds_since(start) < kSecondsToReachTheOp) {
      std::this_thread::yield();
    }
    spring(trap);
  }
}

void FaultInjector::while_transferring() {
  ++pieces_;
  for (Trap& trap : transfer_traps_) {
    if (pieces_ == trap.fault.step) spring(trap);
  }
}

}  // namespace lockstep
