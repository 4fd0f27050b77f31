#include "base/error.h"

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

namespace lockstep {

void fail_errno(const std::string& action, ErrorKind kind) {
  fail(kind, "{}: {}", action, std::generic_category().message(errno));
}

void abort_on_broken_invariant(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "lockstep: broken invariant at %s:%d: %s\n", file, line, condition);
  std::abort();
}

}  // namespace lockstep
