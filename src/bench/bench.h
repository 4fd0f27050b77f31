#pragma once

#include "config/invocation.h"

namespace lockstep {

// `lockstep bench`, on node 0: starts a cell and times its steps.
int bench(Invocation invocation);

}  // namespace lockstep
