#include "backend/backend.h"
#include "backend/weight_arena.h"
#include "base/error.h"

namespace lockstep {
namespace {

[[noreturn]] void refuse_cuda() {
  fail_input(
      "this lockstep was built without CUDA: use --device cpu, or build it with "
      "-DLOCKSTEP_CUDA=ON");
}

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& /*options*/) {
  refuse_cuda();
}

std::unique_ptr<ArenaOwner> create_cuda_arena(int /*gpu*/, int64_t /*bytes*/) {
  refuse_cuda();
}

std::unique_ptr<ArenaMapping> map_cuda_arena(UniqueFd /*descriptor*/, int /*gpu*/,
                                             int64_t /*bytes*/) {
  refuse_cuda();
}

bool built_with_cuda() {
  return false;
}

}  // namespace lockstep
