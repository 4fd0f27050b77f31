#pragma once

#include "config/invocation.h"

namespace lockstep {

// `lockstep doctor`, on every node: checks the machines and the links between them.
int doctor(const Invocation& invocation);

}  // namespace lockstep
