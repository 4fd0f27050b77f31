#include "backend/tier/host_tier.h"
#include "base/error.h"

namespace lockstep {

std::unique_ptr<HostTier> make_cuda_tier(const TierShape&, void*, Progress&) {
  fail_input("this build of lockstep has no CUDA: use --device cpu");
}

}  // namespace lockstep
