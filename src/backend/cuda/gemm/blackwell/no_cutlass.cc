#include "backend/cuda/gemm/blackwell/kernel.h"

namespace lockstep::cuda {

const Fp4Kernel& library_fp4_kernel() {
  static constexpr Fp4Kernel kAbsent{.obstacle = [] {
    return "this lockstep was built without CUTLASS (see -DLOCKSTEP_CUTLASS)";
  }};
  return kAbsent;
}

}  // namespace lockstep::cuda
