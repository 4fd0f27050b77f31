#include "base/error.h"
#include "cli/commands.h"

namespace lockstep {

int bench_url(const Settings& /*settings*/) {
  fail_input("lockstep bench --url is not built");
}

}  // namespace lockstep
