#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/option.h"

namespace lockstep {

// What one cell is asked to do.
struct Invocation {
  std::string role;  // "prefill" or "decode" if a config file describes both; otherwise empty.
  std::string name;  // As in "decode-1", if one launcher runs it beside others.
  Settings settings;
  std::vector<Argument> arguments;  // Each with its fate. A later one overrides an earlier one.

  // Throws an input error that names every refused argument.
  void check_none_refused() const;
  // The main name and final value of each argument that nodes must agree on.
  std::vector<std::pair<std::string, std::string>> cell_wide_values() const;
};

// The --dialect among `words`.
Dialect dialect_of(std::span<const std::string> words);

// Reads the environment ("NAME=value" each), then any config file, then the command line. The
// result has one entry, unless the config file describes separate prefill and decode cells.
std::vector<Invocation> parse_invocations(Command command, std::span<const std::string> words,
                                          std::span<const std::string> environment);

// The value as it may be shown: secrets are starred out.
std::string shown_value(const Argument& argument);

}  // namespace lockstep
