#include "launch/version.h"

#include <fmt/core.h>

#include "backend/backend.h"
#include "cluster/facts.h"

namespace lockstep {

std::string version() {
  return LOCKSTEP_VERSION;
}

std::string build_name() {
  return fmt::format("{} (build {:.12})", version(), build_id());
}

std::string version_report() {
  constexpr const char* kCommit =
#include "commit.inc"
      ;
  std::string text = fmt::format("lockstep {} (cpu{})\ncommit: {}\nbuild: {:.12}\n", version(),
                                 built_with_cuda() ? ", cuda" : "", kCommit, build_id());
  text += "built with: " LOCKSTEP_BUILT_WITH "\n";
  // These are the libraries that it has loaded, which nodes must agree on.
  for (const NamedSetting& fact : library_facts())
    text += fmt::format("{}: {}\n", fact.name, fact.value);
  return text;
}

}  // namespace lockstep
