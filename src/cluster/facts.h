#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "control/node_messages.h"
#include "plan/identity.h"

// What nodes compare when they join.
namespace lockstep {

// The linker's identity of this program, in hexadecimal, which stripping does not change.
std::string build_id();

// The versions of the communication libraries that this process has loaded.
std::vector<NamedSetting> library_facts();

// Of one file in the model's folder. Its value is empty if there is no such file.
NamedSetting file_fact(const std::string& folder, const std::string& name);

// The first of a follower's facts that contradicts the leader's, in words. `who` names it.
std::optional<std::string> find_conflict(std::span<const NamedSetting> leaders,
                                         std::span<const NamedSetting> followers,
                                         std::string_view who);

// What cells compare. It leaves out the bootstrap port.
CellIdentity identity_of(const CellSpec& cell);

}  // namespace lockstep
