#include "backend/cuda/op_scratch.h"

#include <algorithm>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/launcher.h"
#include "backend/cuda/sparse/sparse.h"
#include "backend/cuda/streams/streams.h"

namespace lockstep::cuda {

int64_t most_scratch_bytes(const Program& program, const Limits& limits) {
  const auto scratch_of = [&](const auto& op) -> int64_t {
    if constexpr (requires { scratch_bytes(program, limits, op); }) {
      return scratch_bytes(program, limits, op);
    }
    return 0;
  };
  int64_t most = Launcher::scratch_bytes(program);
  for (const Op& op : program.ops) most = std::max(most, std::visit(scratch_of, op.body));
  return most;
}

}  // namespace lockstep::cuda
