#pragma once

#include <cstdint>

#include "plan/layout.h"
#include "program/program.h"

namespace lockstep::cuda {

// Throws an input error that names the op and the value if the kernels do not cover one of the
// program's ops. Returns the most that the kernels of any op lay out in Context::scratch.
int64_t check_ops(const Program& program, const Limits& limits);

}  // namespace lockstep::cuda
