#include "api/grammar/json/value_set.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace lockstep::grammar {
namespace {

template <class T>
void append(std::vector<T>& list, const std::vector<T>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

int64_t bytes_of(const AllOf& schemas) {
  return sizeof(AllOf) + schemas.size() * sizeof(Subschema);
}

}  // namespace

AllOf both(AllOf a, const AllOf& b) {
  for (const Subschema& schema : b) {
    if (std::ranges::find(a, schema) == a.end()) a.push_back(schema);
  }
  return a;
}

ArrayShape ValueAlgebra::copy(const ArrayShape& shape) {
  budget_.allocate(sizeof(shape) + bytes_of(shape.later_items) + bytes_of(shape.excluded) +
                   shape.contains.size() * sizeof(ArrayShape::Contains));
  for (const AllOf& item : shape.first_items) budget_.allocate(bytes_of(item));
  return shape;
}

ObjectShape ValueAlgebra::copy(const ObjectShape& shape) {
  budget_.allocate(sizeof(shape) + bytes_of(shape.excluded) +
                   (shape.for_each.size() + shape.for_some.size()) *
                       sizeof(ObjectShape::KeyedValue));
  for (const ObjectShape::Member& member : shape.members) {
    budget_.allocate(sizeof(member) + member.name.size() + bytes_of(member.value));
  }
  return shape;
}

JsonValueSet ValueAlgebra::copy(const JsonValueSet& set) {
  JsonValueSet result{set.words, set.strings, set.numbers};
  budget_.allocate(sizeof(set));
  unite(result.arrays, set.arrays);
  unite(result.objects, set.objects);
  return result;
}

// A shape that asks for nothing is kept once: every schema about another type has it.
template <class Shape>
void ValueAlgebra::unite(std::vector<Shape>& shapes, const std::vector<Shape>& more) {
  for (const Shape& shape : more) {
    if (shape == Shape{} && std::ranges::find(shapes, shape) != shapes.end()) continue;
    shapes.push_back(copy(shape));
  }
}

template <class Shape>
void ValueAlgebra::intersect_each(std::vector<Shape>& shapes, const std::vector<Shape>& others) {
  if (others.size() == 1 && others[0] == Shape{}) return;
  std::vector<Shape> products;
  for (const Shape& shape : shapes) {
    for (const Shape& other : others) products.push_back(intersect(shape, other));
  }
  shapes = std::move(products);
}

JsonValueSet ValueAlgebra::any_of(const std::vector<JsonValueSet>& sets) {
  JsonValueSet result;
  std::vector<Regex> strings;
  std::vector<Regex> numbers;
  for (const JsonValueSet& set : sets) {
    result.words |= set.words;
    strings.push_back(set.strings);
    numbers.push_back(set.numbers);
    unite(result.arrays, set.arrays);
    unite(result.objects, set.objects);
  }
  result.strings = pool_.any_of(strings);
  result.numbers = pool_.any_of(numbers);
  return result;
}

JsonValueSet ValueAlgebra::all_of(const std::vector<JsonValueSet>& sets) {
  JsonValueSet result = JsonValueSet::everything();
  // A type that one set lacks would be multiplied out in vain.
  for (const JsonValueSet& set : sets) {
    if (set.arrays.empty()) result.arrays.clear();
    if (set.objects.empty()) result.objects.clear();
  }
  std::vector<Regex> strings;
  std::vector<Regex> numbers;
  for (const JsonValueSet& set : sets) {
    result.words &= set.words;
    strings.push_back(set.strings);
    numbers.push_back(set.numbers);
    intersect_each(result.arrays, set.arrays);
    intersect_each(result.objects, set.objects);
  }
  result.strings = pool_.all_of(strings);
  result.numbers = pool_.all_of(numbers);
  return result;
}

ArrayShape ValueAlgebra::intersect(const ArrayShape& a, const ArrayShape& b) {
  ArrayShape result = copy(a);
  result.first_items.resize(std::max(a.first_items.size(), b.first_items.size()), a.later_items);
  for (size_t i = 0; i < result.first_items.size(); ++i) {
    result.first_items[i] = both(a.item(i), b.item(i));
    budget_.allocate(bytes_of(result.first_items[i]));
  }
  result.later_items = both(a.later_items, b.later_items);
  result.min_items = std::max(a.min_items, b.min_items);
  result.max_items = std::min(a.max_items, b.max_items);
  append(result.contains, b.contains);
  if (b.unique_keyword != nullptr) result.unique_keyword = b.unique_keyword;
  if (b.not_unique_keyword != nullptr) result.not_unique_keyword = b.not_unique_keyword;
  append(result.excluded, b.excluded);
  return result;
}

ObjectShape ValueAlgebra::intersect(const ObjectShape& a, const ObjectShape& b) {
  ObjectShape result = copy(a);
  std::unordered_map<std::string_view, size_t> places;
  for (const ObjectShape::Member& member : a.members) places.emplace(member.name, places.size());
  for (ObjectShape::Member& member : copy(b).members) {
    const auto place = places.find(member.name);
    if (place == places.end()) {
      result.members.push_back(std::move(member));
      continue;
    }
    ObjectShape::Member& known = result.members[place->second];
    known.value = both(std::move(known.value), member.value);
    known.required = known.required || member.required;
  }
  append(result.for_each, b.for_each);
  append(result.for_some, b.for_some);
  if (b.min_members > a.min_members) result.min_keyword = b.min_keyword;
  result.min_members = std::max(a.min_members, b.min_members);
  result.max_members = std::min(a.max_members, b.max_members);
  append(result.excluded, b.excluded);
  result.has_properties = a.has_properties || b.has_properties;
  result.invited_keys = pool_.any_of({a.invited_keys, b.invited_keys});
  return result;
}

}  // namespace lockstep::grammar
