#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api/grammar/regex/regex.h"
#include "base/json_fwd.h"

// Sets of JSON values, closed under union and intersection. What lies inside an array or an object
// is only referred to, so a set may be recursive.
namespace lockstep::grammar {

// The values that a part of a schema document allows, or those that it does not.
struct Subschema {
  const Json* json = nullptr;
  bool negated = false;
  bool is_constant = false;  // `json` is no schema, but the one value.

  Subschema operator!() const { return {json, !negated, is_constant}; }
  auto operator<=>(const Subschema&) const = default;
};

using AllOf = std::vector<Subschema>;  // If empty, it allows any value.

AllOf both(AllOf a, const AllOf& b);

// In the shapes, a `keyword` is the value of the keyword that asked for something, to be named if
// that cannot be enforced.

struct ArrayShape {
  // Of the items from `from` on, between `least` and `most` fit `item`.
  struct Contains {
    Subschema item;
    size_t from = 0;
    int32_t least = 1;
    int32_t most = kUnbounded;

    bool operator==(const Contains&) const = default;
  };

  std::vector<AllOf> first_items;
  AllOf later_items;
  int32_t min_items = 0;
  int32_t max_items = kUnbounded;
  std::vector<Contains> contains;
  const Json* unique_keyword = nullptr;      // The items all differ.
  const Json* not_unique_keyword = nullptr;  // Two are equal.
  AllOf excluded;                            // The other branches of a oneOf: it fits none of them.

  const AllOf& item(size_t index) const {
    return index < first_items.size() ? first_items[index] : later_items;
  }
  bool operator==(const ArrayShape&) const = default;
};

struct ObjectShape {
  struct Member {
    std::string name;
    AllOf value;
    bool required = false;

    bool operator==(const Member&) const = default;
  };
  struct KeyedValue {
    Regex keys;
    AllOf value;
    const Json* keyword = nullptr;

    bool operator==(const KeyedValue&) const = default;
  };

  std::vector<Member> members;       // In the order in which they are written.
  std::vector<KeyedValue> for_each;  // Every member with one of these keys has such a value.
  std::vector<KeyedValue> for_some;  // There is a member with such a key and value.
  int32_t min_members = 0;
  int32_t max_members = kUnbounded;
  const Json* min_keyword = nullptr;
  AllOf excluded;  // As for an array.
  // Under `properties`, members that are not listed are written only with the keys that
  // `additionalProperties` or `patternProperties` asks for.
  bool has_properties = false;
  Regex invited_keys = kNoString;

  bool operator==(const ObjectShape&) const = default;
};

// By default it is empty.
struct JsonValueSet {
  enum Word : uint8_t { kNull = 1, kFalse = 2, kTrue = 4, kAllWords = 7 };

  uint8_t words = 0;
  Regex strings = kNoString;  // Their characters, without quotes or escapes.
  Regex numbers = kNoString;  // See numbers.h.
  std::vector<ArrayShape> arrays;
  std::vector<ObjectShape> objects;

  static JsonValueSet everything() { return {kAllWords, kAnyString, kAnyString, {{}}, {{}}}; }
};

inline constexpr std::pair<JsonValueSet::Word, std::string_view> kJsonWords[] = {
    {JsonValueSet::kNull, "null"}, {JsonValueSet::kFalse, "false"}, {JsonValueSet::kTrue, "true"}};

class ValueAlgebra {
 public:
  ValueAlgebra(RegexPool& pool, Budget& budget) : pool_(pool), budget_(budget) {}

  JsonValueSet any_of(const std::vector<JsonValueSet>& sets);
  JsonValueSet all_of(const std::vector<JsonValueSet>& sets);
  ArrayShape intersect(const ArrayShape& a, const ArrayShape& b);
  ObjectShape intersect(const ObjectShape& a, const ObjectShape& b);

  // These charge the budget for the copy.
  JsonValueSet copy(const JsonValueSet& set);
  ArrayShape copy(const ArrayShape& shape);
  ObjectShape copy(const ObjectShape& shape);

 private:
  template <class Shape>
  void unite(std::vector<Shape>& shapes, const std::vector<Shape>& more);
  template <class Shape>
  void intersect_each(std::vector<Shape>& shapes, const std::vector<Shape>& others);

  RegexPool& pool_;
  Budget& budget_;
};

}  // namespace lockstep::grammar
