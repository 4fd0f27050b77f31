#pragma once

#include <cstdint>

#include "plan/layout.h"
#include "program/program.h"

namespace lockstep::cuda {

// The Context::scratch that the program's ops need. Throws an input error that names the op and the
// value if the kernels do not cover one of them.
int64_t required_scratch(const Program& program, const Limits& limits);

}  // namespace lockstep::cuda
