#include "config/invocation.h"

#include <array>

#include "base/error.h"
#include "base/list.h"

namespace lockstep {

std::string_view name_of(Command command) {
  constexpr std::array kNames = {"serve", "generate", "bench", "plan", "doctor", "route", "status"};
  return kNames.at(static_cast<size_t>(command));
}

std::string_view name_of(Dialect dialect) {
  constexpr std::array kNames = {"sglang", "vllm", "trtllm"};
  return kNames.at(static_cast<size_t>(dialect));
}

void Invocation::check_none_refused() const {
  std::vector<std::string> refusals;
  for (const Argument& argument : arguments) {
    if (argument.status != FlagStatus::kRefused) continue;
    refusals.push_back(fmt::format("{} is refused: {}", argument.name, argument.note));
  }
  if (!refusals.empty()) fail_input("{}", join(refusals, ". "));
}

std::string shown_value(const Argument& argument) {
  const auto mentions = [&](std::string_view word) { return argument.name.ends_with(word); };
  const bool secret = argument.option->value == "KEY" || mentions("_KEY") || mentions("_TOKEN");
  return secret ? "***" : argument.text();
}

}  // namespace lockstep
