#include "backend/tier/host_tier.h"
#include "backend/tier/plane_copier.h"
#include "base/error.h"

namespace lockstep {
namespace {

[[noreturn]] void refuse() {
  fail_input("this build of lockstep has no CUDA: use --device cpu");
}

}  // namespace

std::unique_ptr<HostTier> make_cuda_tier(const TierShape&, void*, Progress&) {
  refuse();
}

std::unique_ptr<PlaneCopier> make_cuda_plane_copier(int64_t) {
  refuse();
}

}  // namespace lockstep
