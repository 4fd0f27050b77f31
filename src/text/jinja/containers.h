#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/heap.h"
#include "text/jinja/value.h"

// Looking into strings, lists and dicts. Strings are indexed by character, as in Python.
namespace lockstep::jinja {

Value* find_entry(Heap& heap, Dict& dict, Value key);  // Null if there is none.
void set_entry(Heap& heap, Dict& dict, Value key, Value value);

// What a for loop sees: items, keys or characters. An undefined value is empty.
std::vector<Value> iterate(Heap& heap, Value value);
std::vector<Value> entry_pairs(Heap& heap, Value dict);
int64_t length(Heap& heap, Value value);

// Stable, in either direction.
void sort_by_key(Heap& heap, std::vector<std::pair<Value, Value>>& entries, bool reverse);

// `object.name` and `object[key]`. What is missing is undefined; looking into that is an error.
Value get_attribute(Heap& heap, Value object, std::string_view name);
Value get_item(Heap& heap, Value object, Value key);
Value get_slice(Heap& heap, Value object, Value start, Value stop, Value step);

}  // namespace lockstep::jinja
