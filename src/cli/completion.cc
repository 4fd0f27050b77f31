#include "cli/completion.h"

#include <algorithm>

#include "base/error.h"
#include "cli/help.h"
#include "cli/option_index.h"
#include "cli/parser.h"

namespace lockstep {
namespace {

using Names = std::vector<std::string_view>;

Names command_names() {
  Names names = {"--help", "--version"};
  for (const Command command : kCommands) names.push_back(name_of(command));
  for (const SimpleCommand& command : simple_commands()) {
    if (command.listed) names.push_back(command.name);
  }
  return names;
}

Names flag_names(const OptionIndex& index) {
  Names names = {"--help"};
  for (const OptionGroup* group : index.groups()) {
    for (const Option& option : group->options) {
      if (option.status != FlagStatus::kHonoured) continue;
      for (const std::string_view name : option.all_names()) names.push_back(name);
    }
  }
  return names;
}

// An option's reader names its choices when it is given none of them.
Names choices_of(const Option& option) {
  Settings unused;
  Argument probe{.option = &option, .words = {""}};
  try {
    if (option.apply != nullptr) option.apply(unused, probe);
  } catch (const Error&) {
    return probe.choices;
  }
  return {};
}

// `before` is not empty.
Names candidates(std::span<const std::string> before, std::string_view typed) {
  if (before.size() == 1 && before.front() == "help") return command_names();
  const auto command =
      std::ranges::find(kCommands, before.front(), [](Command any) { return name_of(any); });
  if (command == kCommands.end()) return {};
  if (before.back() == "--dialect") {
    return {name_of(Dialect::kSglang), name_of(Dialect::kVllm), name_of(Dialect::kTrtllm)};
  }
  const OptionIndex index(*command, dialect_of(before));
  if (typed.starts_with('-')) return flag_names(index);
  const Option* option =
      before.back().starts_with('-') ? index.match(before.back()).option : nullptr;
  return option != nullptr ? choices_of(*option) : Names();
}

}  // namespace

std::vector<std::string> completions(std::span<const std::string> words) {
  if (words.empty()) return {};
  // Bash cuts --name=value into three words.
  std::vector<std::string> before(words.begin(), words.end() - 1);
  std::erase(before, "=");
  const std::string typed = words.back() == "=" ? "" : words.back();
  std::vector<std::string> found;
  for (const std::string_view name : before.empty() ? command_names() : candidates(before, typed)) {
    if (name.starts_with(typed)) found.emplace_back(name);
  }
  return found;
}

}  // namespace lockstep
