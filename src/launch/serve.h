#pragma once

#include <functional>

#include "config/invocation.h"

namespace lockstep {

// `lockstep serve`, on node 0. `on_port`, if given, learns the HTTP port as soon as it is taken.
int serve(const Invocation& invocation, const std::function<void(int)>& on_port = {});

}  // namespace lockstep
