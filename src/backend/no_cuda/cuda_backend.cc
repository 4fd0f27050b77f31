#include "backend/backend.h"
#include "base/error.h"

namespace lockstep {

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& /*options*/) {
  fail_input(
      "this lockstep was built without CUDA: use --device cpu, or build it with "
      "-DLOCKSTEP_CUDA=ON");
}

bool built_with_cuda() {
  return false;
}

}  // namespace lockstep
