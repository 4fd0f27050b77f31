#include "base/soft_limits.h"

#include <sys/resource.h>

#include <initializer_list>

namespace lockstep {

void raise_soft_limits() {
  for (const auto resource : {RLIMIT_NOFILE, RLIMIT_MEMLOCK}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0) continue;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
  }
}

}  // namespace lockstep
