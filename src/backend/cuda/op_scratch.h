#pragma once

#include <cstdint>

#include "plan/layout.h"
#include "program/program.h"

namespace lockstep::cuda {

// The most that the kernels of any op lay out in Context::scratch. check_ops() has passed.
int64_t most_scratch_bytes(const Program& program, const Limits& limits);

}  // namespace lockstep::cuda
