#include "config/invocation.h"

#include <array>

#include "base/error.h"

namespace lockstep {

std::string_view name_of(Command command) {
  constexpr std::array kNames = {"serve", "generate", "bench", "plan", "doctor", "route", "status"};
  return kNames.at(static_cast<size_t>(command));
}

std::string_view name_of(Dialect dialect) {
  constexpr std::array kNames = {"sglang", "vllm", "trtllm"};
  return kNames.at(static_cast<size_t>(dialect));
}

void Invocation::add_problems(Problems& problems) const {
  for (const std::string& error : errors) problems.add(error);
  for (const Argument& argument : arguments) {
    if (argument.status != FlagStatus::kRefused) continue;
    problems.add(fmt::format("{}{} is refused: {}", argument.origin, argument.name, argument.note));
  }
}

std::string shown_value(const Argument& argument) {
  const std::string name = lower_case(argument.name);
  const auto holds = [&](const char* word) { return name.find(word) != std::string::npos; };
  const bool secret = argument.option->value.find("KEY") != std::string_view::npos ||
                      name.ends_with("key") || name.ends_with("_token") || holds("password") ||
                      holds("secret") || holds("watermark");
  return secret ? "***" : argument.text();
}

}  // namespace lockstep
