#include "backend/backend.h"
#include "base/error.h"

namespace lockstep {

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& /*options*/) {
  fail_input("this lockstep has no CPU kernels yet: use --device cuda");
}

}  // namespace lockstep
