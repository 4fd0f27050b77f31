#pragma once

#include <string>
#include <vector>

#include "plan/identity.h"

// What tells one checkpoint from another of the same shape.
namespace lockstep {

// One for each weight file. They cover every byte of a checkpoint of up to 64 MiB, and of a larger
// one that much, taken from up to 4,096 of its tensors.
std::vector<NamedSetting> weight_facts(const std::string& folder);

// All of those in one.
std::string weight_digest(const std::string& folder);

}  // namespace lockstep
