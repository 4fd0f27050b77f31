#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api/grammar/json/document.h"
#include "api/grammar/json/value_set.h"
#include "api/grammar/regex/pattern.h"

namespace lockstep::grammar {

// The meaning of a JSON Schema, of any draft from 4 to 2020-12: the set of values that each of its
// parts allows. Every method may throw an input error that names a keyword.
//
// A negation is pushed down to single keywords, and each of those knows its own opposite. So where
// a set leaves out doubtful values (see MatchedBy and numbers.h), its opposite does too.
class Schema {
 public:
  Schema(const SchemaDocument& document, RegexPool& pool, Budget& budget)
      : document_(document), pool_(pool), budget_(budget), algebra_(pool, budget) {}

  // No shape in it has anything `excluded`.
  JsonValueSet values(const AllOf& schemas);
  // It may miss that a set of arrays or objects is empty, but never claims so wrongly.
  bool is_empty(const AllOf& schemas);
  // What a member's value must fit, with all that applies to its key.
  AllOf value_of(const ObjectShape& shape, const ObjectShape::Member& member);

 private:
  // One keyword of one schema.
  struct Keyword {
    std::string_view name;
    const Json& value;
    const Json& schema;
    bool negated = false;
  };
  using Reader = JsonValueSet (Schema::*)(const Keyword&);

  // schema.cc
  const JsonValueSet& read(Subschema schema);
  JsonValueSet read_all(const AllOf& schemas);
  JsonValueSet read_keywords(const Json& schema, bool negated);
  JsonValueSet read_keyword(Reader reader, const Keyword& keyword);
  JsonValueSet combine(const std::vector<JsonValueSet>& sets, bool all);
  static JsonValueSet no_effect(const Keyword& keyword);
  static AllOf no_value();
  bool is_empty(const ArrayShape& shape);
  bool is_empty(const ObjectShape& shape);
  template <class Shape>
  std::vector<Shape> without_excluded(std::vector<Shape> shapes,
                                      std::vector<Shape> JsonValueSet::* kind);
  void leave_out_unlisted(ObjectShape& shape, const ObjectShape& other);

  JsonValueSet reference(const Keyword& keyword);
  JsonValueSet branches(const Keyword& keyword);
  JsonValueSet one_of(const Keyword& keyword);
  JsonValueSet negation(const Keyword& keyword);
  JsonValueSet condition(const Keyword& keyword);
  JsonValueSet unsupported(const Keyword& keyword);

  // value_keywords.cc
  JsonValueSet type(const Keyword& keyword);
  JsonValueSet constants(const Keyword& keyword);
  JsonValueSet equal_to(const Json& value);
  JsonValueSet other_than(const Json& value);
  JsonValueSet bound(const Keyword& keyword);
  JsonValueSet multiple_of(const Keyword& keyword);
  JsonValueSet length(const Keyword& keyword);
  JsonValueSet pattern(const Keyword& keyword);
  JsonValueSet format(const Keyword& keyword);
  Regex search_for(std::string_view pattern, MatchedBy dialects);
  // The sizes that a keyword such as minItems or maxLength leaves.
  std::pair<int32_t, int32_t> sizes(const Keyword& keyword) const;

  // container_keywords.cc
  JsonValueSet item_count(const Keyword& keyword);
  JsonValueSet items(const Keyword& keyword);
  JsonValueSet contains(const Keyword& keyword);
  JsonValueSet unique_items(const Keyword& keyword);
  JsonValueSet member_count(const Keyword& keyword);
  JsonValueSet properties(const Keyword& keyword);
  JsonValueSet required(const Keyword& keyword);
  JsonValueSet pattern_properties(const Keyword& keyword);
  JsonValueSet other_properties(const Keyword& keyword);
  JsonValueSet property_names(const Keyword& keyword);
  JsonValueSet dependencies(const Keyword& keyword);
  JsonValueSet keyed_values(const Keyword& keyword, std::vector<ObjectShape::KeyedValue> rules);
  std::optional<std::vector<const Json*>> evaluated_with(const Keyword& keyword);

  const SchemaDocument& document_;
  RegexPool& pool_;
  Budget& budget_;
  ValueAlgebra algebra_;
  std::map<Subschema, std::optional<JsonValueSet>> sets_;  // Nothing while it is being read.
  std::map<AllOf, bool> emptiness_;
  int depth_ = 0;  // Of calls of read() and is_empty().
};

}  // namespace lockstep::grammar
