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
  ValueSet values(const AllOf& schemas);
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
  using Reader = ValueSet (Schema::*)(const Keyword&);

  // schema.cc
  const ValueSet& read(Subschema schema);
  ValueSet read_all(const AllOf& schemas);
  ValueSet read_keywords(const Json& schema, bool negated);
  ValueSet read_keyword(Reader reader, const Keyword& keyword);
  ValueSet combine(const std::vector<ValueSet>& sets, bool all);
  static ValueSet no_effect(const Keyword& keyword);
  static AllOf no_value();
  bool is_empty(const ArrayShape& shape);
  bool is_empty(const ObjectShape& shape);
  template <class Shape>
  std::vector<Shape> without_excluded(std::vector<Shape> shapes,
                                      std::vector<Shape> ValueSet::* kind);
  void leave_out_unlisted(ObjectShape& shape, const ObjectShape& other);

  ValueSet reference(const Keyword& keyword);
  ValueSet branches(const Keyword& keyword);
  ValueSet one_of(const Keyword& keyword);
  ValueSet negation(const Keyword& keyword);
  ValueSet condition(const Keyword& keyword);
  ValueSet unsupported(const Keyword& keyword);

  // value_keywords.cc
  ValueSet type(const Keyword& keyword);
  ValueSet constants(const Keyword& keyword);
  ValueSet equal_to(const Json& value);
  ValueSet other_than(const Json& value);
  ValueSet bound(const Keyword& keyword);
  ValueSet multiple_of(const Keyword& keyword);
  ValueSet length(const Keyword& keyword);
  ValueSet pattern(const Keyword& keyword);
  ValueSet format(const Keyword& keyword);
  Regex search_for(std::string_view pattern, MatchedBy dialects);
  // The sizes that a keyword such as minItems or maxLength leaves.
  std::pair<int32_t, int32_t> sizes(const Keyword& keyword) const;

  // container_keywords.cc
  ValueSet item_count(const Keyword& keyword);
  ValueSet items(const Keyword& keyword);
  ValueSet contains(const Keyword& keyword);
  ValueSet unique_items(const Keyword& keyword);
  ValueSet member_count(const Keyword& keyword);
  ValueSet properties(const Keyword& keyword);
  ValueSet required(const Keyword& keyword);
  ValueSet pattern_properties(const Keyword& keyword);
  ValueSet other_properties(const Keyword& keyword);
  ValueSet property_names(const Keyword& keyword);
  ValueSet dependencies(const Keyword& keyword);
  ValueSet keyed_values(const Keyword& keyword, std::vector<ObjectShape::KeyedValue> rules);
  std::optional<std::vector<const Json*>> evaluated_with(const Keyword& keyword);

  const SchemaDocument& document_;
  RegexPool& pool_;
  Budget& budget_;
  ValueAlgebra algebra_;
  std::map<Subschema, std::optional<ValueSet>> sets_;  // Nothing while it is being read.
  std::map<AllOf, bool> emptiness_;
  int depth_ = 0;  // Of calls of read() and is_empty().
};

}  // namespace lockstep::grammar
