// A schema as a whole, and the keywords that combine schemas.
#include "api/grammar/json/schema.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "api/field.h"
#include "base/json.h"

namespace lockstep::grammar {
namespace {

constexpr int kMaxSchemaDepth = 256;
constexpr int kMaxEmptinessDepth = 8;

}  // namespace

const JsonValueSet& Schema::read(Subschema schema) {
  const auto [entry, is_new] = sets_.try_emplace(schema);
  std::optional<JsonValueSet>& set = entry->second;
  if (set) return *set;
  const Json& json = *schema.json;
  if (!is_new || ++depth_ > kMaxSchemaDepth) {
    document_.reject(json, "its $ref goes round in a circle, or through too many schemas");
  }
  if (schema.is_constant) {
    set = schema.negated ? other_than(json) : equal_to(json);
  } else if (json.is_boolean()) {
    set = json.get<bool>() != schema.negated ? JsonValueSet::everything() : JsonValueSet{};
  } else if (json.is_object()) {
    set = read_keywords(json, schema.negated);
  } else {
    document_.reject(json, "it must be a schema");
  }
  --depth_;
  return *set;
}

JsonValueSet Schema::read_all(const AllOf& schemas) {
  std::vector<JsonValueSet> sets;
  for (const Subschema schema : schemas) sets.push_back(algebra_.copy(read(schema)));
  return algebra_.all_of(sets);
}

JsonValueSet Schema::read_keywords(const Json& schema, bool negated) {
  // Members are written in the order in which these list them. Any other keyword is an annotation.
  static constexpr std::pair<std::string_view, Reader> kReaders[] = {
      {"type", &Schema::type},
      {"$ref", &Schema::reference},
      {"$dynamicRef", &Schema::unsupported},
      {"$recursiveRef", &Schema::unsupported},
      {"properties", &Schema::properties},
      {"allOf", &Schema::branches},
      {"anyOf", &Schema::branches},
      {"oneOf", &Schema::one_of},
      {"const", &Schema::constants},
      {"enum", &Schema::constants},
      {"required", &Schema::required},
      {"not", &Schema::negation},
      {"if", &Schema::condition},
      {"minimum", &Schema::bound},
      {"maximum", &Schema::bound},
      {"exclusiveMinimum", &Schema::bound},
      {"exclusiveMaximum", &Schema::bound},
      {"multipleOf", &Schema::multiple_of},
      {"minLength", &Schema::length},
      {"maxLength", &Schema::length},
      {"pattern", &Schema::pattern},
      {"format", &Schema::format},
      {"minItems", &Schema::item_count},
      {"maxItems", &Schema::item_count},
      {"prefixItems", &Schema::items},
      {"items", &Schema::items},
      {"additionalItems", &Schema::items},
      {"unevaluatedItems", &Schema::items},
      {"contains", &Schema::contains},
      {"uniqueItems", &Schema::unique_items},
      {"minProperties", &Schema::member_count},
      {"maxProperties", &Schema::member_count},
      {"patternProperties", &Schema::pattern_properties},
      {"additionalProperties", &Schema::other_properties},
      {"unevaluatedProperties", &Schema::other_properties},
      {"propertyNames", &Schema::property_names},
      {"dependencies", &Schema::dependencies},
      {"dependentRequired", &Schema::dependencies},
      {"dependentSchemas", &Schema::dependencies},
  };
  std::vector<JsonValueSet> sets;
  for (const auto& [name, reader] : kReaders) {
    if (const Json* value = document_.keyword(schema, name)) {
      sets.push_back(read_keyword(reader, {name, *value, schema, negated}));
    }
  }
  return combine(sets, !negated);
}

JsonValueSet Schema::read_keyword(Reader reader, const Keyword& keyword) {
  try {
    return (this->*reader)(keyword);
  } catch (const FieldError&) {
    throw;
  } catch (const Error& error) {  // From a pattern.
    document_.cannot_enforce(keyword.value, fmt::format("({})", error.what()));
    return no_effect(keyword);
  }
}

JsonValueSet Schema::combine(const std::vector<JsonValueSet>& sets, bool all) {
  return all ? algebra_.all_of(sets) : algebra_.any_of(sets);
}

// A keyword about one type holds for all values of the others, so its opposite holds for none.
JsonValueSet Schema::no_effect(const Keyword& keyword) {
  return keyword.negated ? JsonValueSet{} : JsonValueSet::everything();
}

AllOf Schema::no_value() {
  static const Json never = false;
  return {{&never}};
}

JsonValueSet Schema::unsupported(const Keyword& keyword) {
  document_.cannot_enforce(keyword.value, "here");
  return no_effect(keyword);
}

JsonValueSet Schema::reference(const Keyword& keyword) {
  const Json* target = document_.target_of(keyword.value);
  return target == nullptr ? unsupported(keyword) : read_all({{target, keyword.negated}});
}

JsonValueSet Schema::branches(const Keyword& keyword) {
  std::vector<JsonValueSet> sets;
  for (const Json& branch : document_.list(keyword.value)) {
    sets.push_back(read_all({{&branch, keyword.negated}}));
  }
  return combine(sets, (keyword.name == "allOf") != keyword.negated);
}

JsonValueSet Schema::one_of(const Keyword& keyword) {
  // Schemas that are not written for a validator often mean anyOf by it.
  if (!document_.is_strict()) return branches(keyword);
  const std::span<const Json> all = document_.list(keyword.value);
  std::vector<JsonValueSet> sets;
  if (keyword.negated) {  // None, or any two.
    sets.push_back(branches(keyword));
    for (size_t i = 0; i < all.size(); ++i) {
      for (size_t j = 0; j < i; ++j) sets.push_back(read_all({{&all[i]}, {&all[j]}}));
    }
    return algebra_.any_of(sets);
  }
  // Branches are nearly always disjoint, and a negated array or object has many shapes. So those
  // are negated later, and only if need be.
  for (const Json& branch : all) {
    std::vector<JsonValueSet> parts{read_all({{&branch}})};
    const bool has_scalars =
        parts[0].words != 0 || parts[0].strings != kNoString || parts[0].numbers != kNoString;
    // Hundreds of constants, each with a title, must not each carry the negations of all others.
    const auto string = pool_.strings(parts[0].strings, 1);
    const auto number = pool_.strings(parts[0].numbers, 1);
    const auto unless_met = [&](Regex wanted, const std::optional<std::vector<std::string>>& own) {
      return own && (own->empty() || pool_.matches(wanted, own->front())) ? kAnyString : wanted;
    };
    AllOf others;
    for (const Json& other : all) {
      if (&other == &branch) continue;
      budget_.spend();
      others.push_back({&other});
      if (!has_scalars) continue;
      const JsonValueSet& rest = read({&other, true});
      parts.push_back({rest.words,
                       unless_met(rest.strings, string),
                       unless_met(rest.numbers, number),
                       {{}},
                       {{}}});
    }
    JsonValueSet& rule = parts.emplace_back(JsonValueSet::everything());
    rule.arrays[0].excluded = rule.objects[0].excluded = others;
    sets.push_back(algebra_.all_of(parts));
  }
  return algebra_.any_of(sets);
}

JsonValueSet Schema::negation(const Keyword& keyword) {
  return read_all({{&keyword.value, !keyword.negated}});
}

JsonValueSet Schema::condition(const Keyword& keyword) {
  std::vector<JsonValueSet> cases;
  for (const bool holds : {true, false}) {
    AllOf schemas{{&keyword.value, !holds}};
    if (const Json* outcome = document_.keyword(keyword.schema, holds ? "then" : "else")) {
      schemas.push_back({outcome, keyword.negated});
    } else if (keyword.negated) {
      continue;
    }
    cases.push_back(read_all(schemas));
  }
  return algebra_.any_of(cases);
}

JsonValueSet Schema::values(const AllOf& schemas) {
  JsonValueSet set = read_all(schemas);
  set.arrays = without_excluded(std::move(set.arrays), &JsonValueSet::arrays);
  set.objects = without_excluded(std::move(set.objects), &JsonValueSet::objects);
  return set;
}

template <class Shape>
std::vector<Shape> Schema::without_excluded(std::vector<Shape> shapes,
                                            std::vector<Shape> JsonValueSet::* kind) {
  std::vector<Shape> done;
  while (!shapes.empty()) {
    Shape shape = std::move(shapes.back());
    shapes.pop_back();
    if (is_empty(shape)) continue;
    AllOf excluded = std::exchange(shape.excluded, {});
    const auto overlaps = [&](const Shape& other) {
      if constexpr (std::is_same_v<Shape, ObjectShape>) leave_out_unlisted(shape, other);
      return !is_empty(algebra_.intersect(shape, other));
    };
    while (!excluded.empty() && std::ranges::none_of(read(excluded.back()).*kind, overlaps)) {
      excluded.pop_back();
    }
    if (excluded.empty()) {
      done.push_back(std::move(shape));
      continue;
    }
    shape.excluded.assign(excluded.begin(), excluded.end() - 1);
    for (const Shape& outside : read(!excluded.back()).*kind) {
      shapes.push_back(algebra_.intersect(shape, outside));
    }
  }
  return done;
}

// If `other` requires a member that `shape` would not write anyway, `shape` is made to lack it. The
// two are then disjoint, which spares a shape for each other way of not fitting `other`.
void Schema::leave_out_unlisted(ObjectShape& shape, const ObjectShape& other) {
  if (!shape.has_properties || shape.min_members > 0) return;
  for (const ObjectShape::Member& member : other.members) {
    if (!member.required || pool_.matches(shape.invited_keys, member.name)) continue;
    budget_.spend(std::ssize(shape.members));
    if (std::ranges::count(shape.members, member.name, &ObjectShape::Member::name) > 0) continue;
    shape.members.push_back({member.name, no_value()});
    return;
  }
}

bool Schema::is_empty(const AllOf& schemas) {
  if (depth_ == kMaxEmptinessDepth) return false;
  const auto [entry, is_new] = emptiness_.try_emplace(schemas, false);
  budget_.spend();
  if (!is_new) return entry->second;
  const JsonValueSet set = read_all(schemas);
  const auto is_empty_shape = [&](const auto& shape) { return is_empty(shape); };
  ++depth_;
  entry->second = set.words == 0 && pool_.is_empty(set.strings) && pool_.is_empty(set.numbers) &&
                  std::ranges::all_of(set.arrays, is_empty_shape) &&
                  std::ranges::all_of(set.objects, is_empty_shape);
  --depth_;
  return entry->second;
}

bool Schema::is_empty(const ArrayShape& shape) {
  for (size_t i = 0; std::cmp_less(i, shape.min_items) && i <= shape.first_items.size(); ++i) {
    if (is_empty(shape.item(i))) return true;
  }
  return shape.min_items > shape.max_items;
}

bool Schema::is_empty(const ObjectShape& shape) {
  return shape.min_members > shape.max_members ||
         std::ranges::any_of(shape.members, [&](const ObjectShape::Member& member) {
           return member.required && is_empty(value_of(shape, member));
         });
}

AllOf Schema::value_of(const ObjectShape& shape, const ObjectShape::Member& member) {
  AllOf value = member.value;
  for (const ObjectShape::KeyedValue& rule : shape.for_each) {
    if (pool_.matches(rule.keys, member.name)) value = both(std::move(value), rule.value);
  }
  return value;
}

}  // namespace lockstep::grammar
