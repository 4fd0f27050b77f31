#include "plan/progress.h"

#include <array>

namespace lockstep {

std::string_view name_of(Phase phase) {
  constexpr std::array kNames = {"join",     "verify", "preflight", "connect",
                                 "rehearse", "load",   "capture",   "ready"};
  const auto index = static_cast<size_t>(phase);
  return index < kNames.size() ? kNames[index] : "unknown";
}

}  // namespace lockstep
