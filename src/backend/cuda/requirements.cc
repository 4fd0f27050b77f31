#include "backend/cuda/requirements.h"

#include <algorithm>
#include <initializer_list>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/moe/experts.h"
#include "backend/cuda/sampling/sampling.h"
#include "backend/cuda/sparse/sparse.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

// Each call checks an op, and returns its scratch bytes. Those of Linear and Mlp are the
// Launcher's.
struct Requirements {
  const Program& program;
  const Limits& limits;

  // Kernels move the rows of these 16 bytes at a time.
  void need_matrices(std::initializer_list<BufferId> ids) const {
    for (const BufferId id : ids) {
      if (!id.valid()) continue;
      const Buffer& buffer = program[id];
      if (buffer.dtype != DType::kBF16) {
        fail_input("{} is {}, but the GPU computes in bfloat16: use --dtype bfloat16", buffer.name,
                   name_of(buffer.dtype));
      }
      if (buffer.cols % 8 != 0) {
        fail_input("{} has {} columns, but the GPU needs a multiple of 8: use --device cpu",
                   buffer.name, buffer.cols);
      }
    }
  }

  // The FP8 kernels check their own shapes.
  void need_weights(std::initializer_list<BufferId> ids) const {
    for (const BufferId id : ids) {
      if (id.valid() && program[id].dtype != DType::kF8E4M3) need_matrices({id});
    }
  }

  static void need_at_most(int64_t value, int64_t most, const char* what) {
    if (value <= most) return;
    fail_input("it has {} {}, but the GPU takes at most {}: use --device cpu", value, what, most);
  }

  int64_t check_norm(BufferId in, BufferId out) const {
    need_matrices({in, out});
    need_at_most(program[out].cols, kMaxNormCols, "columns");
    return 0;
  }

  int64_t operator()(const op::AddNorm& op) const { return check_norm(op.in, op.out); }
  int64_t operator()(const op::Norm& op) const { return check_norm(op.in, op.out); }

  int64_t operator()(const op::Embed& op) const {
    need_matrices({op.table, op.out});
    return 0;
  }

  int64_t operator()(const op::PickSamples& op) const {
    need_matrices({op.in, op.out});
    return 0;
  }

  int64_t operator()(const op::Linear& op) const {
    need_matrices({op.in});
    need_weights({op.weight});
    return 0;
  }

  int64_t operator()(const op::Mlp& op) const {
    need_matrices({op.in, op.out});
    need_weights({op.weights.gate_up, op.weights.down});
    return 0;
  }

  int64_t operator()(const op::Route& op) const {
    need_matrices({op.in, op.weight});
    const int64_t experts = program[op.weight].capacity;
    need_at_most(experts, kMaxExperts, "experts");
    need_at_most(op.groups, kMaxExpertGroups, "groups of experts");
    need_at_most(program[op.experts].cols, kMaxTopK, "experts for each token");
    return std::max<int64_t>(program[op.in].capacity * experts, kMaxPartLogits) *
           size_of(DType::kF32);
  }

  int64_t operator()(const op::Experts& op) const {
    need_matrices({op.in, op.out});
    need_weights({op.routed.gate_up, op.routed.down, op.shared.gate_up, op.shared.down});
    need_at_most(op.count, kMaxExperts, "experts");
    return ExpertsRun::scratch_bytes(program, op);
  }

  int64_t operator()(const auto& op) const {
    if constexpr (requires { scratch_bytes(program, limits, op); }) {
      return scratch_bytes(program, limits, op);
    }
    return 0;
  }
};

}  // namespace

int64_t required_scratch(const Program& program, const Limits& limits) {
  int64_t most = 0;
  for (const Op& op : program.ops) {
    try {
      most = std::max(most, std::visit(Requirements{program, limits}, op.body));
    } catch (const Error& error) {
      fail(error.kind(), "cannot run {} on CUDA: {}", op.name, error.what());
    }
  }
  return most;
}

}  // namespace lockstep::cuda
