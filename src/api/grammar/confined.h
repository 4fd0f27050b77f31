#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace lockstep::grammar {

struct Confinement {
  int cpu_seconds = 0;
  int64_t memory_bytes = 0;  // Beyond what this process has.
};

// Runs `work` in a copy of this process, so that it can be stopped and may even crash, and returns
// what it returns: nothing if it threw, crashed or passed a limit. Only the calling thread is
// copied, so `work` must take no lock but malloc's. Throws a system error if `stop` is set first.
std::optional<std::string> run_confined(const std::function<std::string()>& work,
                                        const Confinement& limits, const std::atomic<bool>& stop);

}  // namespace lockstep::grammar
