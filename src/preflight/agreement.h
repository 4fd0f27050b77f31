#pragma once

#include <span>
#include <vector>

#include "preflight/checks.h"

namespace lockstep::preflight {

struct Member {
  int32_t node = 0;
  bool cuda_build = false;
  Machine machine;
  Job job;

  LOCKSTEP_WIRE_FIELDS(node, cuda_build, machine, job)
};

// What only a comparison of nodes can show. `members` are two or more, in the order of their nodes.
std::vector<Finding> compare_members(std::span<const Member> members);

}  // namespace lockstep::preflight
