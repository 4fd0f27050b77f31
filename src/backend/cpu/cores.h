#pragma once

#include <string>
#include <vector>

namespace lockstep::cpu {

// What one rank gets of the processors that this process may use.
struct CoreShare {
  int threads = 1;
  // Where it should run and keep its memory; both are empty on a machine of one NUMA node. Within
  // those nodes the kernel places threads, since other programs may be using the same cores.
  std::vector<int> nodes;
  std::vector<int> processors;
};

std::vector<int> allowed_processors();

// Deals the physical cores of `allowed` to `ranks`, in order of their NUMA nodes, and returns the
// share of rank `index`. It has a thread for each core, or fewer under a control group's quota.
// `root` is the folder that holds proc and sys.
CoreShare share_cores(const std::vector<int>& allowed, int ranks, int index,
                      const std::string& root = "");

// Keeps this thread, and those that it starts from now on, on the share's nodes. Over several nodes
// it interleaves memory, unless the process was started with a policy of its own.
void move_to(const CoreShare& share);

}  // namespace lockstep::cpu
