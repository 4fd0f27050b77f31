#include "plan/identity.h"

#include <fmt/format.h>

#include <algorithm>

namespace lockstep {
namespace {

std::string_view value_in(std::span<const IdentityField> traits, const std::string& name) {
  const auto found = std::ranges::find(traits, name, &IdentityField::name);
  return found == traits.end() ? std::string_view("absent") : found->value;
}

}  // namespace

std::optional<std::string> find_difference(std::span<const IdentityField> first,
                                           std::string_view first_name,
                                           std::span<const IdentityField> second,
                                           std::string_view second_name) {
  for (const std::span<const IdentityField> side : {first, second}) {
    for (const IdentityField& trait : side) {
      const std::string_view one = value_in(first, trait.name);
      const std::string_view other = value_in(second, trait.name);
      if (one == other) continue;
      return fmt::format("{} is {} on {} and {} on {}", trait.name, one, first_name, other,
                         second_name);
    }
  }
  return {};
}

}  // namespace lockstep
