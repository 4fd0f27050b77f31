#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include "layers.h"

// What the benchmarks of single ops share: choosing cases by name, and printing their figures.
namespace lockstep {

// What a kernel must move and compute.
struct Cost {
  double bytes = 0;
  double operations = 0;
};

struct Result {
  std::string kernel;       // Part of the name of the kernel that does the op's main work.
  std::vector<Cost> costs;  // Its launches take turns among these.
  Timing timing;
};

struct Case {
  std::string name;
  std::function<Result()> run;
};

inline void print_rates(const char* label, const Cost& cost, double seconds) {
  fmt::print(" | {}{:8.1f} us{:5.0f} GB/s{:5.0f} TFLOP/s", label, seconds * 1e6,
             cost.bytes / seconds / 1e9, cost.operations / seconds / 1e12);
}

// One line for the op and its main kernel, and one for where the time goes.
inline void print(const std::string& name, const Result& result) {
  Cost total;
  for (const Cost& cost : result.costs) {
    total.bytes += cost.bytes;
    total.operations += cost.operations;
  }
  std::vector<double> main_seconds(result.costs.size());
  std::vector<Launch> profile;
  size_t turn = 0;
  for (const Launch& launch : result.timing.launches) {
    if (launch.kernel.find(result.kernel) != std::string::npos) {
      main_seconds[turn++ % main_seconds.size()] += launch.seconds;
    }
    const auto same = std::ranges::find(profile, launch.kernel, &Launch::kernel);
    (same != profile.end() ? *same : profile.emplace_back(launch.kernel)).seconds += launch.seconds;
  }
  fmt::print("{:<42}", name);
  print_rates("op", total, result.timing.seconds);
  for (size_t i = 0; i < std::min(turn, main_seconds.size()); ++i) {
    print_rates("kernel", result.costs[i], main_seconds[i]);
  }
  fmt::print("\n ");
  for (const Launch& launch : profile)
    fmt::print("   {} {:.1f}", launch.kernel, launch.seconds * 1e6);
  fmt::print("\n");
  std::fflush(stdout);
}

// Runs the cases whose names contain any of the arguments, or all if there are none.
inline int run_cases(const std::vector<Case>& cases, int argc, char** argv) {
  std::vector<std::string> filters(argv + 1, argv + argc);
  if (filters.empty()) filters.emplace_back();
  try {
    for (const std::string& filter : filters) {
      for (const auto& [name, run] : cases) {
        if (name.find(filter) != std::string::npos) print(name, run());
      }
    }
  } catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
  return 0;
}

}  // namespace lockstep
