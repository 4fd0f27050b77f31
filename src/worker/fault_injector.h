#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "comm/transport.h"
#include "control/rank_messages.h"

namespace lockstep {

// Carries out the faults of --inject-fault that are meant for one rank in this epoch. The rank
// calls it at every place where one may strike; without any, no call does anything.
class FaultInjector {
 public:
  // `progress` outlives it.
  FaultInjector(const CellSpec& cell, const Program& program, const Progress& progress);

  void begin_phase(Phase phase);
  // After one of `blocks` blocks of weights, with which `fraction` of them are loaded.
  void while_loading(double fraction, size_t blocks);

  // In the rehearsal, `step` is the round.
  void begin_step(int64_t step, std::span<const Token> tokens, int32_t pass);
  // After the op's stamp, and before its communication begins.
  void after_op(int32_t op, Backend& backend);
  // Whether the collective is still to be run.
  bool alter(int32_t op, Collective& collective) const;
  std::optional<RankId> lost_to(int32_t op) const;  // As in Collective.
  // A GPU reaches an op long after the host, which must therefore wait for it.
  void after_launch();

  // Between reading a piece of KV and passing it on. Only the thread that does so calls it.
  void while_transferring();

 private:
  struct PendingFault {
    Injection fault;
    std::vector<int32_t> ops;  // By pass; see targets_of().
    bool armed = false;        // In this step.
    bool spent = false;

    bool is_at(int32_t op) const { return std::ranges::count(ops, op) > 0; }
  };

  static void inject(PendingFault& pending);

  const Progress& progress_;
  bool on_gpu_;
  std::vector<PendingFault> faults_;
  Phase phase_ = Phase::kJoin;
  int64_t step_ = 0;
  int32_t pass_ = 0;

  std::vector<PendingFault> transfer_faults_;
  int64_t pieces_ = 0;
};

}  // namespace lockstep
