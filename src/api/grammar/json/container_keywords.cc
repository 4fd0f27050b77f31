// The keywords about arrays and objects.
#include <algorithm>
#include <set>
#include <utility>

#include "api/grammar/json/schema.h"
#include "base/json.h"

namespace lockstep::grammar {
namespace {

const Json::object_t& members_of(const SchemaDocument& document, const Json& value) {
  if (!value.is_object()) document.reject(value, "it must be an object");
  return value.get_ref<const Json::object_t&>();
}

// One shape that has all of `names` or, if `negated`, one for each that lacks it.
std::vector<ObjectShape> having(const SchemaDocument& document, const Json& names, bool negated,
                                const AllOf& no_value) {
  std::vector<ObjectShape> shapes(negated ? 0 : 1);
  std::set<std::string_view> seen;
  for (const Json& item : document.list(names)) {
    const std::string& name = document.text(item);
    if (!seen.insert(name).second) continue;
    if (negated) {
      shapes.push_back({.members = {{name, no_value}}});
    } else {
      shapes[0].members.push_back({name, {}, true});
    }
  }
  return shapes;
}

}  // namespace

// The schemas whose keywords count for additionalProperties, unevaluatedItems or the like: its own,
// and for the unevaluated kind those that always apply with it. Nothing if that depends on the
// value.
std::optional<std::vector<const Json*>> Schema::evaluated_with(const Keyword& keyword) {
  std::vector<const Json*> schemas{&keyword.schema};
  if (!keyword.name.starts_with("unevaluated")) return schemas;
  const auto add = [&](const Json* schema) {
    if (schema != nullptr && std::ranges::count(schemas, schema) == 0) schemas.push_back(schema);
  };
  for (size_t i = 0; i < schemas.size(); ++i) {
    const Json& schema = *schemas[i];
    for (const char* name :
         {"anyOf", "oneOf", "if", "dependentSchemas", "dependencies", "contains"}) {
      if (document_.keyword(schema, name) == nullptr) continue;
      if (keyword.value != true)
        document_.cannot_enforce(keyword.value, fmt::format("beside {}", name));
      return std::nullopt;
    }
    if (i > 0 && document_.keyword(schema, keyword.name) != nullptr) return std::nullopt;
    if (const Json* reference = document_.keyword(schema, "$ref"))
      add(document_.target_of(*reference));
    if (const Json* all = document_.keyword(schema, "allOf")) {
      for (const Json& branch : document_.list(*all)) add(&branch);
    }
  }
  return schemas;
}

JsonValueSet Schema::item_count(const Keyword& keyword) {
  JsonValueSet set = no_effect(keyword);
  const auto [least, most] = sizes(keyword);
  set.arrays = {{.min_items = least, .max_items = most}};
  return set;
}

// Before draft 2020-12, `items` with a list and `additionalItems` did what `prefixItems` and
// `items` do.
JsonValueSet Schema::items(const Keyword& keyword) {
  JsonValueSet set = no_effect(keyword);
  if (keyword.name == "prefixItems" || (keyword.name == "items" && keyword.value.is_array())) {
    for (int32_t i = 0; const Json& item : document_.list(keyword.value)) {
      if (keyword.negated) {
        set.arrays.push_back(
            algebra_.copy({.first_items = std::vector<AllOf>(i), .min_items = i + 1}));
      }
      set.arrays.back().first_items.push_back({{&item, keyword.negated}});
      ++i;
    }
    return set;
  }

  const std::optional<std::vector<const Json*>> schemas = evaluated_with(keyword);
  if (!schemas) return set;
  size_t from = 0;
  for (const Json* schema : *schemas) {
    const Json* all = document_.keyword(*schema, "items");
    const bool is_tuple = all != nullptr && all->is_array();
    const Json* first = is_tuple ? all : document_.keyword(*schema, "prefixItems");
    const Json* later = is_tuple ? document_.keyword(*schema, "additionalItems") : all;
    if (later != &keyword.value && (later != nullptr || keyword.name == "additionalItems"))
      return set;
    if (first != nullptr) from = std::max(from, first->size());
  }
  if (keyword.negated) {
    set.arrays = {{.contains = {{{&keyword.value, true}, from}}}};
  } else {
    set.arrays = {{.first_items = std::vector<AllOf>(from), .later_items = {{&keyword.value}}}};
  }
  return set;
}

JsonValueSet Schema::contains(const Keyword& keyword) {
  const auto count = [&](std::string_view name, int32_t otherwise) {
    const Json* value = document_.keyword(keyword.schema, name);
    return value != nullptr ? document_.count(*value) : otherwise;
  };
  const int32_t least = count("minContains", 1);
  const int32_t most = count("maxContains", kUnbounded);
  JsonValueSet set = no_effect(keyword);
  const auto between = [&](int32_t low, int32_t high) {
    return ArrayShape{.contains = {{{&keyword.value}, 0, low, high}}};
  };
  if (!keyword.negated) set.arrays = {between(least, most)};
  if (keyword.negated && least > 0) set.arrays.push_back(between(0, least - 1));
  if (keyword.negated && most < kUnbounded) set.arrays.push_back(between(most + 1, kUnbounded));
  return set;
}

JsonValueSet Schema::unique_items(const Keyword& keyword) {
  JsonValueSet set = no_effect(keyword);
  if (!keyword.value.is_boolean()) document_.reject(keyword.value, "it must be true or false");
  if (keyword.value == false) return set;
  set.arrays = {keyword.negated ? ArrayShape{.min_items = 2, .not_unique_keyword = &keyword.value}
                                : ArrayShape{.unique_keyword = &keyword.value}};
  return set;
}

JsonValueSet Schema::member_count(const Keyword& keyword) {
  JsonValueSet set = no_effect(keyword);
  const auto [least, most] = sizes(keyword);
  set.objects = {{.min_members = least, .max_members = most, .min_keyword = &keyword.value}};
  return set;
}

JsonValueSet Schema::properties(const Keyword& keyword) {
  JsonValueSet set = no_effect(keyword);
  if (!keyword.negated) set.objects[0].has_properties = true;
  for (const auto& [name, schema] : members_of(document_, keyword.value)) {
    if (keyword.negated) set.objects.emplace_back();
    // Draft 3 marks a property with `"required": true`, and many tools' schemas still do.
    const Json* mark = document_.keyword(schema, "required");
    const bool is_marked = mark != nullptr && *mark == true;
    set.objects.back().members.push_back(
        {name, {{&schema, keyword.negated}}, keyword.negated || is_marked});
    if (keyword.negated && is_marked) set.objects.push_back({.members = {{name, no_value()}}});
  }
  return set;
}

JsonValueSet Schema::required(const Keyword& keyword) {
  JsonValueSet set = no_effect(keyword);
  if (keyword.value.is_boolean()) return set;  // See properties().
  set.objects = having(document_, keyword.value, keyword.negated, no_value());
  return set;
}

// The values in `rules` are negated already, if the keyword is.
JsonValueSet Schema::keyed_values(const Keyword& keyword,
                                  std::vector<ObjectShape::KeyedValue> rules) {
  JsonValueSet set = no_effect(keyword);
  if (keyword.negated) {
    for (ObjectShape::KeyedValue& rule : rules)
      set.objects.push_back({.for_some = {std::move(rule)}});
    return set;
  }
  std::vector<Regex> invited;
  for (const ObjectShape::KeyedValue& rule : rules) {
    if (*rule.value[0].json != false) invited.push_back(rule.keys);
  }
  set.objects = {{.for_each = std::move(rules), .invited_keys = pool_.any_of(invited)}};
  return set;
}

JsonValueSet Schema::pattern_properties(const Keyword& keyword) {
  const MatchedBy dialects = keyword.negated ? MatchedBy::kAllDialects : MatchedBy::kAnyDialect;
  std::vector<ObjectShape::KeyedValue> rules;
  for (const auto& [text, schema] : members_of(document_, keyword.value)) {
    rules.push_back({search_for(text, dialects), {{&schema, keyword.negated}}, &keyword.value});
  }
  return keyed_values(keyword, std::move(rules));
}

JsonValueSet Schema::other_properties(const Keyword& keyword) {
  const std::optional<std::vector<const Json*>> schemas = evaluated_with(keyword);
  if (!schemas) return no_effect(keyword);
  const MatchedBy dialects = keyword.negated ? MatchedBy::kAnyDialect : MatchedBy::kAllDialects;
  std::vector<Regex> covered;
  for (const Json* schema : *schemas) {
    const Json* additional = document_.keyword(*schema, "additionalProperties");
    if (additional != nullptr && additional != &keyword.value) return no_effect(keyword);
    for (const std::string_view name : {"properties", "patternProperties"}) {
      const Json* listed = document_.keyword(*schema, name);
      if (listed == nullptr) continue;
      for (const auto& member : members_of(document_, *listed)) {
        covered.push_back(name == "properties" ? pool_.literal(member.first)
                                               : search_for(member.first, dialects));
      }
    }
  }
  const Regex others = pool_.complement(pool_.any_of(covered));
  return keyed_values(keyword, {{others, {{&keyword.value, keyword.negated}}, &keyword.value}});
}

JsonValueSet Schema::property_names(const Keyword& keyword) {
  const Regex names = read({&keyword.value, keyword.negated}).strings;
  if (keyword.negated) return keyed_values(keyword, {{names, {}, &keyword.value}});
  return keyed_values(keyword, {{pool_.complement(names), no_value(), &keyword.value}});
}

// For each name: the object lacks it, or has it and fits what depends on it.
JsonValueSet Schema::dependencies(const Keyword& keyword) {
  std::vector<JsonValueSet> sets;
  for (const auto& [name, dependent] : members_of(document_, keyword.value)) {
    const std::vector<ObjectShape> outcomes =
        dependent.is_array() ? having(document_, dependent, keyword.negated, no_value())
                             : read({&dependent, keyword.negated}).objects;
    JsonValueSet& set = sets.emplace_back(no_effect(keyword));
    if (!keyword.negated) set.objects[0].members = {{name, no_value()}};
    const ObjectShape has_name{.members = {{name, {}, true}}};
    for (const ObjectShape& outcome : outcomes)
      set.objects.push_back(algebra_.intersect(has_name, outcome));
  }
  return combine(sets, !keyword.negated);
}

}  // namespace lockstep::grammar
