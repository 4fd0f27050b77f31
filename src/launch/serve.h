#pragma once

#include <functional>

#include "config/invocation.h"

namespace lockstep {

// Either may be empty.
struct ServeHooks {
  std::function<void(int)> on_port;  // Learns the HTTP port as soon as it is taken.
  std::function<void()> on_ready;
};

// `lockstep serve`, on node 0.
int serve(const Invocation& invocation, const ServeHooks& hooks = {});

}  // namespace lockstep
