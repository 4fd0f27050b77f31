#pragma once

#include <span>
#include <string>
#include <string_view>

#include "config/settings.h"

namespace lockstep {

// A command that takes no flags.
struct SimpleCommand {
  std::string_view name;
  std::string_view operands;
  std::string_view summary;
  std::string_view details;  // Whole lines, or none.
  bool listed = true;        // False if it is for programs to run.
};

std::span<const SimpleCommand> simple_commands();
const SimpleCommand* find_simple_command(std::string_view name);  // Null if there is none.
std::string usage_of(const SimpleCommand& command);

std::string overview();
std::string help_for(const SimpleCommand& command);
std::string help_for(Command command, Dialect dialect);
// docs/flags.md.
std::string flag_reference();

}  // namespace lockstep
