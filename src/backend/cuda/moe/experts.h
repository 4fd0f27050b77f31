#pragma once

#include <cstdint>
#include <optional>

#include "backend/cuda/context.h"
#include "backend/cuda/gemm/dense.h"
#include "backend/cuda/moe/routing.h"
#include "backend/cuda/rowwise.h"

namespace lockstep::cuda {

// One run of an Experts op, laid out in scratch memory: group the choices, multiply, and mix. It
// leaves the start of the scratch alone, for the logits of a Route that is fused with the grouping.
class ExpertsRun {
 public:
  static int64_t scratch_bytes(const Program& program, const op::Experts& op);

  // The grouping stores the number of experts that got a row in `touched`, on the device.
  ExpertsRun(const Context& context, const op::Experts& op, int32_t* touched);

  const ExpertGrouping& grouping() const { return grouping_; }
  // The shared expert's first product, if it cannot join the launch of the routed one. It needs no
  // routing, so a caller may run it earlier, and then says so.
  std::optional<GroupedGemm> separate_gate_up() const;
  void skip_separate_gate_up() { gate_up_.dense_rows = 0; }
  void multiply(const Context& context, DenseGemm& dense) const;
  const ExpertOutputs& mixture() const { return mixture_; }

 private:
  ExpertGrouping grouping_;
  GroupedGemm gate_up_;
  GroupedGemm down_;
  ExpertOutputs mixture_;
};

}  // namespace lockstep::cuda
