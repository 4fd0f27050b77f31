#include "backend/cuda/sparse/sparse.h"

#include "base/error.h"

namespace lockstep::cuda {

int64_t scratch_bytes(const Program& /*program*/, const Limits& /*limits*/,
                      const op::Indexer& /*op*/) {
  fail_input("sparse attention runs on the CPU only: use --device cpu");
}

void run(const Context& /*context*/, const op::Indexer& /*op*/) {
  LOCKSTEP_CHECK(false);
}

}  // namespace lockstep::cuda
