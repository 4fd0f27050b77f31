#include "plan/identity.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/list.h"

namespace lockstep {

std::optional<std::string> describe_difference(std::span<const ValueAt> values,
                                               std::string_view separator) {
  std::set<std::string_view> known;
  std::vector<std::string> parts;
  for (const auto& [value, place] : values) {
    if (value.empty()) continue;
    known.insert(value);
    parts.push_back(fmt::format("{} on {}", value, place));
  }
  if (known.size() < 2) return {};
  return join(parts, separator);
}

std::optional<SettingMismatch> find_difference(std::span<const NamedSetting> first,
                                               std::string_view first_name,
                                               std::span<const NamedSetting> second,
                                               std::string_view second_name) {
  const NamedSetting unset{.value = "not set"};
  for (const NamedSetting& other : second) {
    const auto found = std::ranges::find(first, other.name, &NamedSetting::name);
    const NamedSetting& one = found != first.end() ? *found : unset;
    std::optional<std::string> values =
        describe_difference(std::array{ValueAt{one.value, std::string(first_name)},
                                       ValueAt{other.value, std::string(second_name)}});
    if (!values) continue;
    const size_t part = std::ranges::mismatch(one.parts, other.parts).in1 - one.parts.begin();
    if (part < one.part_names.size()) *values += ", first in the tensor " + one.part_names[part];
    return SettingMismatch{other.name, std::move(*values)};
  }
  return {};
}

}  // namespace lockstep
