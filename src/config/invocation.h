#pragma once

#include <string>
#include <utility>
#include <vector>

#include "config/option.h"
#include "config/problems.h"

namespace lockstep {

std::string_view name_of(Command command);
std::string_view name_of(Dialect dialect);

// What one cell is asked to do.
struct Invocation {
  std::string role;  // "prefill" or "decode" if a config file describes both; otherwise empty.
  std::string name;  // As in "decode-1", if one launcher runs it beside others.
  Settings settings;
  std::vector<Argument> arguments;  // Each with its status. A later one overrides an earlier one.
  // The main name and final value of each argument that nodes must agree on.
  std::vector<std::pair<std::string, std::string>> cell_wide_values;

  // About flags that are unknown or have a bad value. They are not among `arguments`.
  std::vector<std::string> errors;

  // Adds the errors, and the reason of every refused argument.
  void add_problems(Problems& problems) const;
};

// The value as it may be shown: secrets are starred out.
std::string shown_value(const Argument& argument);

}  // namespace lockstep
