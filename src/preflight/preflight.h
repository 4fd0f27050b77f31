#pragma once

#include <span>
#include <string>
#include <vector>

#include "plan/layout.h"
#include "preflight/finding.h"

// The checks that a node makes of itself before it starts its ranks:
//
//   preflight::enforce(preflight::check_node(layout, {.node = 1, .address = "10.0.0.2"}));
//
// A test can fake a GPU machine for CPU ranks. If the system root holds a file `simulated-gpus`,
// the GPUs listed there replace the driver's answers, and the ranks are checked as if they used
// them. With `--system-root tests/preflight/machines/gb200_without_imex`, a cell of two nodes fails
// with "no usable IMEX channel" and a cell of one node starts. With `.../gb200`, both start.
// Without that file, a CPU cell is never checked for anything that only GPUs use.
namespace lockstep::preflight {

struct LocalNode {
  int node = 0;
  std::string address;  // By which it reaches the leader, or is reached. Empty on one node.
  std::string system_root = "/";
  int first_gpu = 0;
};

// Makes only the checks that `layout` needs, and contacts nobody. It reads a few files. A CUDA cell
// also has the driver list its GPUs, and asks NVML if it spans nodes and has no IMEX channel; each
// of those runs in a child process, for up to 10 s. Throws an input error if the system root is no
// folder.
std::vector<Finding> check_node(const Layout& layout, const LocalNode& local);

// Logs each warning. If any check has failed, throws a system error with every failure and its fix.
void enforce(std::span<const Finding> findings);

}  // namespace lockstep::preflight
