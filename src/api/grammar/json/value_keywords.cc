// The keywords about types, constants, numbers and strings.
#include <algorithm>
#include <cmath>

#include "api/grammar/json/formats.h"
#include "api/grammar/json/numbers.h"
#include "api/grammar/json/schema.h"
#include "base/json.h"

namespace lockstep::grammar {
namespace {

constexpr double kLargestDivisor = 1e9;

uint8_t word_of(const Json& value) {
  if (value.is_boolean()) return value.get<bool>() ? JsonValueSet::kTrue : JsonValueSet::kFalse;
  return value.is_null() ? JsonValueSet::kNull : 0;
}

}  // namespace

JsonValueSet Schema::type(const Keyword& keyword) {
  constexpr std::string_view kTypes[] = {"null",    "boolean", "string", "number",
                                         "integer", "array",   "object"};
  const Json& value = keyword.value;
  std::vector<std::string_view> names;
  for (const Json& name : value.is_array() ? document_.list(value) : std::span(&value, 1)) {
    names.emplace_back(document_.text(name));
    if (std::ranges::count(kTypes, names.back()) == 0)
      document_.reject(name, "it must be a JSON type");
  }
  const auto lists = [&](std::string_view name) { return std::ranges::count(names, name) > 0; };
  const auto allows = [&](std::string_view name) { return lists(name) != keyword.negated; };
  JsonValueSet set;
  if (allows("null")) set.words |= JsonValueSet::kNull;
  if (allows("boolean")) set.words |= JsonValueSet::kFalse | JsonValueSet::kTrue;
  if (allows("string")) set.strings = kAnyString;
  if (allows("number")) set.numbers = kAnyString;
  if (lists("integer") && !lists("number")) {
    set.numbers = keyword.negated ? non_integers(pool_) : integers(pool_);
  }
  if (allows("array")) set.arrays.emplace_back();
  if (allows("object")) set.objects.emplace_back();
  return set;
}

JsonValueSet Schema::constants(const Keyword& keyword) {
  const Json& value = keyword.value;
  std::vector<JsonValueSet> sets;
  for (const Json& one : keyword.name == "enum" ? document_.list(value) : std::span(&value, 1)) {
    sets.push_back(keyword.negated ? other_than(one) : equal_to(one));
  }
  return combine(sets, keyword.negated);
}

JsonValueSet Schema::equal_to(const Json& value) {
  JsonValueSet set{.words = word_of(value)};
  const auto size = static_cast<int32_t>(value.size());
  if (value.is_string()) {
    set.strings = pool_.literal(document_.text(value));
  } else if (value.is_number()) {
    set.numbers = exactly(pool_, value);
  } else if (value.is_array()) {
    set.arrays.push_back({.min_items = size, .max_items = size});
    for (const Json& item : value) set.arrays[0].first_items.push_back({{&item, false, true}});
  } else if (value.is_object()) {
    set.objects.push_back({.max_members = size, .has_properties = true});
    for (const auto& [name, member] : value.get_ref<const Json::object_t&>()) {
      set.objects[0].members.push_back({name, {{&member, false, true}}, true});
    }
  }
  return set;
}

JsonValueSet Schema::other_than(const Json& value) {
  JsonValueSet set = JsonValueSet::everything();
  set.words &= ~word_of(value);
  const auto size = static_cast<int32_t>(value.size());
  if (value.is_string()) {
    set.strings = pool_.complement(pool_.literal(document_.text(value)));
  } else if (value.is_number()) {
    set.numbers =
        pool_.any_of({within(pool_, {value, true, true}), within(pool_, {value, false, true})});
  } else if (value.is_array()) {
    set.arrays = {{.max_items = size - 1}, {.min_items = size + 1}};
    for (int32_t i = 0; i < size; ++i) {
      ArrayShape differs{.first_items = std::vector<AllOf>(i), .min_items = i + 1};
      differs.first_items.push_back({{&value[i], true, true}});
      set.arrays.push_back(algebra_.copy(differs));
    }
  } else if (value.is_object()) {
    std::vector<Regex> names;
    for (const auto& [name, member] : value.get_ref<const Json::object_t&>()) {
      names.push_back(pool_.literal(name));
      set.objects.push_back({.members = {{name, no_value()}}});
      set.objects.push_back({.members = {{name, {{&member, true, true}}, true}}});
    }
    set.objects[0].for_some = {{pool_.complement(pool_.any_of(names)), {}, &value}};
  }
  return set;
}

JsonValueSet Schema::bound(const Keyword& keyword) {
  JsonValueSet set = no_effect(keyword);
  const bool is_upper = keyword.name.ends_with("aximum");
  const bool is_exclusive = keyword.name.starts_with("exclusive");
  // In draft 4, exclusiveMinimum is a flag that changes what minimum means.
  if (is_exclusive && keyword.value.is_boolean()) return set;
  if (!keyword.value.is_number()) document_.reject(keyword.value, "it must be a number");
  const Json* flag =
      document_.keyword(keyword.schema, is_upper ? "exclusiveMaximum" : "exclusiveMinimum");
  const Bound limit{keyword.value, is_upper, is_exclusive || (flag != nullptr && *flag == true)};
  set.numbers = within(pool_, keyword.negated ? limit.opposite() : limit);
  return set;
}

// Validators divide in floating point, and so disagree on whether 0.07 is a multiple of 0.01.
JsonValueSet Schema::multiple_of(const Keyword& keyword) {
  JsonValueSet set = no_effect(keyword);
  const double divisor = keyword.value.is_number() ? keyword.value.get<double>() : 0;
  if (divisor <= 0) document_.reject(keyword.value, "it must be a number above 0");
  if (divisor != std::floor(divisor) || divisor > kLargestDivisor) {
    document_.cannot_enforce(keyword.value, "unless it is a small integer");
    return set;
  }
  const Regex multiples =
      pool_.concat({parse_pattern(pool_, "-?"), pool_.multiple_of(static_cast<int32_t>(divisor))});
  set.numbers =
      pool_.all_of({integers(pool_), keyword.negated ? pool_.complement(multiples) : multiples});
  if (keyword.negated) set.numbers = pool_.any_of({set.numbers, non_integers(pool_)});
  return set;
}

std::pair<int32_t, int32_t> Schema::sizes(const Keyword& keyword) const {
  const int32_t limit = document_.count(keyword.value);
  if (keyword.name.starts_with("min")) {
    return keyword.negated ? std::pair(0, limit - 1) : std::pair(limit, kUnbounded);
  }
  if (!keyword.negated) return {0, limit};
  return limit == kUnbounded ? std::pair(1, 0) : std::pair(limit + 1, kUnbounded);
}

JsonValueSet Schema::length(const Keyword& keyword) {
  JsonValueSet set = no_effect(keyword);
  const auto [least, most] = sizes(keyword);
  set.strings = pool_.repeat(kAnyCharacter, least, most);
  return set;
}

Regex Schema::search_for(std::string_view pattern, MatchedBy dialects) {
  return pool_.containing(parse_pattern(pool_, pattern, dialects));
}

JsonValueSet Schema::pattern(const Keyword& keyword) {
  JsonValueSet set = no_effect(keyword);
  const std::string& text = document_.text(keyword.value);
  set.strings = keyword.negated ? pool_.complement(search_for(text, MatchedBy::kAnyDialect))
                                : search_for(text, MatchedBy::kAllDialects);
  return set;
}

JsonValueSet Schema::format(const Keyword& keyword) {
  JsonValueSet set = no_effect(keyword);
  if (const std::optional<std::string> known = pattern_of_format(document_.text(keyword.value))) {
    set.strings = parse_pattern(pool_, *known);
    if (keyword.negated) set.strings = pool_.complement(set.strings);
  }
  return set;
}

}  // namespace lockstep::grammar
