#pragma once

#include <cstdint>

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
  // For the kernel that groups.
  Overlap grouping_overlap() const;
  // The shared expert needs no routing. If it can begin with the router's product, this runs that
  // product and returns true. It comes before the grouping.
  bool multiply_logits(const Context& context, const GroupedGemm& logits);
  void multiply(const Context& context, DenseGemm& dense) const;
  // Whether that mixes the results too. If not, the caller does.
  bool mixes() const { return mixes_; }
  const ExpertOutputs& mixture() const { return mixture_; }

 private:
  bool streams() const { return grouping_.tile_rows == kStreamingTileRows; }
  // Whether the shared expert's part of a product cannot join the launch of the routed one.
  bool is_separate(const GroupedGemm& gemm) const;
  // Runs such a part, and returns the rest.
  GroupedGemm without_separate(const Context& context, DenseGemm& dense, GroupedGemm gemm) const;

  ExpertGrouping grouping_;
  GroupedGemm gate_up_;
  GroupedGemm down_;
  ExpertOutputs mixture_;
  bool rounds_beside_grouping_ = false;
  bool mixes_ = false;
  bool down_beside_ = false;  // The shared expert's second product runs beside other kernels.
};

}  // namespace lockstep::cuda
