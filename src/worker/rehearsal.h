#pragma once

#include "backend/backend.h"
#include "comm/transport.h"
#include "worker/executor.h"

namespace lockstep {

// Runs each distinct communication op of the Program on its real buffers, with empty, skewed and
// even batches, and checks every value that arrives. A link that connects but does not deliver is
// so found before any weight is read. Every rank calls it at the same time.
void rehearse(const Layout& layout, const Program& program, const Executor& executor,
              Backend& backend, Transport& transport);

}  // namespace lockstep
