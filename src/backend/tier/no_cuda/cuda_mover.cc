#include "backend/tier/page_mover.h"
#include "backend/tier/plane_copier.h"
#include "base/error.h"

namespace lockstep {
namespace {

[[noreturn]] void refuse() {
  fail_input("this build of lockstep has no CUDA: use --device cpu");
}

}  // namespace

std::unique_ptr<PageMover> make_cuda_mover(const TierShape&, void*, Progress&) {
  refuse();
}

std::unique_ptr<PlaneCopier> make_cuda_plane_copier() {
  refuse();
}

}  // namespace lockstep
