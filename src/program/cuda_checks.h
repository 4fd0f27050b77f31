#pragma once

#include "plan/layout.h"
#include "program/program.h"

namespace lockstep::cuda {

// Throws an input error that names the op and the value if the CUDA kernels do not cover one of the
// program's ops. It needs no CUDA, so `plan` refuses what the backend would, in any build.
void check_ops(const Program& program, const Limits& limits);

}  // namespace lockstep::cuda
