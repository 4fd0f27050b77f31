#pragma once

#include <functional>

#include "config/invocation.h"

namespace lockstep {

// Runs one node of a fleet's cell in a child process until a signal, and starts it again, on the
// same port, whenever it ends. The pause before that doubles with each failure in a row, from a
// second to a minute. It throws the node's failure if the cell has never been ready, or after
// --max-restarts.
//
// Call it before any thread has started: the router's process cannot fork, so each node has such a
// parent of its own. `on_port`, if given, learns the node's HTTP port once.
void run_with_restarts(Invocation invocation, const std::function<void(int)>& on_port = {});

}  // namespace lockstep
