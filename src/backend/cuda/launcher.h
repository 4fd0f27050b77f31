#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backend/cuda/context.h"
#include "backend/cuda/gemm/dense.h"
#include "backend/cuda/handles.h"
#include "backend/cuda/rowwise.h"
#include "backend/cuda/sampling/sampling.h"

namespace lockstep::cuda {

class ExpertsRun;

// Launches the kernels of a Program's ops. It holds back a Route and the last kernel of Experts,
// since the op that follows can usually share those launches, and likewise a Linear whose
// input the next one has too. And it has a norm round its output to FP8 for the products that
// follow.
class Launcher {
 public:
  // The most that a Linear, Mlp, Route or Experts op of the program lays out.
  static int64_t scratch_bytes(const Program& program);

  // On the device: `samples` has an entry for each sample, and `touched` one for each Experts op
  // of a pass.
  Launcher(const Program& program, SampleResult* samples, int32_t* touched, cudaStream_t stream);

  // Launches the op context.stamp.op.
  void launch(Context context);
  // Launches whatever is held back. Call it before anything else uses the stream.
  void settle();

 private:
  // Null unless the op that is held back is of this kind.
  template <class Kind>
  const Kind* held() const;
  void track_rounded_norm(const Context& context);
  void launch(const Context& context, const op::AddNorm& op);
  void launch(const Context& context, const op::Linear& op);
  void launch(const Context& context, const op::Mlp& op);
  void launch(const Context& context, const op::Route& op);
  // `experts` is optional: those for which it also groups its choices.
  void launch_held_route(const op::Route& op, ExpertsRun* experts);
  void launch(const Context& context, const op::Experts& op);
  void launch_in_rounds(const Context& context, const op::Experts& op);
  void launch(const Context& context, const op::Sample& op);
  template <class Other>
  void launch(const Context& context, const Other& op);

  DenseGemm gemm_;
  DeviceMemory workspace_;
  DeviceMemory counters_;
  SampleResult* samples_;
  std::vector<int32_t*> touched_;  // By op.

  DeviceMemory rounded_memory_;
  RoundedNorm rounded_;
  Range rounded_ops_;  // Those that may read it.

  std::optional<Context> held_;  // Of the op whose last kernel is held back.
  ExpertOutputs held_mixture_;   // If that is an Experts op.
};

}  // namespace lockstep::cuda
