#pragma once

#include "config/invocation.h"

namespace lockstep {

// `lockstep generate`, on node 0: answers one prompt or a file of requests, without a server.
int generate(const Invocation& invocation);

}  // namespace lockstep
