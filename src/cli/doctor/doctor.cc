#include "base/error.h"
#include "cli/commands.h"

namespace lockstep {

int doctor(const Invocation& /*invocation*/) {
  fail_input("lockstep doctor is not built");
}

}  // namespace lockstep
