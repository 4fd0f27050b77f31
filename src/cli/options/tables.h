#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "config/option.h"

// The option tables. Parsing, help and the flag reference all read them.
namespace lockstep::options {

using Groups = std::vector<OptionGroup>;

const Groups& common();  // In every dialect.
const Groups& of_command(Command command);
Groups route();
const Groups& sglang();
const Groups& vllm();
const Groups& trtllm();
const Groups& variables();  // Of the environment.

inline const Groups& of_dialect(Dialect dialect) {
  return dialect == Dialect::kSglang ? sglang() : dialect == Dialect::kVllm ? vllm() : trtllm();
}

OptionGroup balancing_options(Dialect dialect);
OptionGroup speculation_options(Dialect dialect);

Option from_common(std::string_view main_name);

// Flags or variables that lockstep does not act on, all for one reason. In `names`, a bare name is
// a switch, NAME= takes a value and NAME=... any number of them. Under a refusal, NAME=a|b lets
// those values pass, since they ask for what lockstep does anyway.
struct UnusedOptions {
  FlagStatus status = FlagStatus::kNoEffect;
  std::string_view why;
  std::string_view names;
};

constexpr UnusedOptions ignore(std::string_view why, std::string_view names) {
  return {FlagStatus::kNoEffect, why, names};
}

constexpr UnusedOptions refuse(std::string_view why, std::string_view names) {
  return {FlagStatus::kRefused, why, names};
}

OptionGroup group_of(std::string_view title, std::initializer_list<UnusedOptions> lists);

inline Groups with_unused(Groups groups, const Groups& unused) {
  groups.insert(groups.end(), unused.begin(), unused.end());
  return groups;
}

// The rest of each engine's flags. One that changes replies or isolation is never ignored.
Groups sglang_unused();
Groups vllm_unused();
Groups trtllm_unused();

}  // namespace lockstep::options
