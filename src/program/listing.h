#pragma once

#include <cstdint>
#include <string>

#include "plan/layout.h"
#include "program/program.h"

// Programs in words.
namespace lockstep {

// All that the members of a group must agree on about an op that begins communication, as in
// "all-reduce of lane 0's tokens x 7168 bfloat16".
std::string describe_communication(const Layout& layout, const Program& program,
                                   const op::Any& body);

// The ops of one pass in order, one a line. Consecutive layers with the same ops stand once.
std::string list_pass(const Layout& layout, const Program& program, int32_t pass);

// What follows the name of an op of a micro-batch or of a draft round.
std::string suffix_of(const Op& op);

}  // namespace lockstep
