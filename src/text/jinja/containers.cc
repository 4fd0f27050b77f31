#include "text/jinja/containers.h"

#include <algorithm>
#include <list>
#include <string>
#include <utility>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/utf8.h"

namespace lockstep::jinja {
namespace {

// `dict.items` is the method even where "items" is a key, as it often is in a JSON schema.
bool is_dict_method(std::string_view name) {
  return name == "items" || name == "keys" || name == "values" || name == "get";
}

Value loop_attribute(const Loop& loop, std::string_view name) {
  const int64_t size = std::ssize(loop.items);
  if (name == "index0") return loop.index;
  if (name == "index") return loop.index + 1;
  if (name == "first") return loop.index == 0;
  if (name == "last") return loop.index + 1 == size;
  if (name == "length") return size;
  if (name == "revindex") return size - loop.index;
  if (name == "revindex0") return size - loop.index - 1;
  if (name == "depth") return int64_t{1};
  if (name == "depth0") return int64_t{0};
  if (name == "previtem" && loop.index > 0) return loop.items[loop.index - 1];
  if (name == "nextitem" && loop.index + 1 < size) return loop.items[loop.index + 1];
  return Undefined{name};
}

// Where each character starts, and then where the text ends.
std::vector<uint32_t> character_offsets(Heap& heap, std::string_view text) {
  heap.spend_bytes(sizeof(uint32_t) * text.size());
  std::vector<uint32_t> offsets;
  for (uint32_t offset = 0; offset <= text.size(); ++offset) {
    if (offset == text.size() || !is_continuation_byte(text[offset])) offsets.push_back(offset);
  }
  return offsets;
}

// Calls `visit` with each index that the slice takes from `size` items.
template <class Visit>
void for_each_index(int64_t size, Value start, Value stop, Value step, Visit visit) {
  const int64_t stride = step.is<None>() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) fail_input("a slice's step is zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = size + lowest;
  const auto resolve = [&](Value bound, int64_t fallback) {
    if (bound.is<None>()) return fallback;
    const int64_t index = bound.integer();
    return std::clamp(index < 0 ? index + size : index, lowest, highest);
  };
  const int64_t end = resolve(stop, stride > 0 ? highest : lowest);
  for (int64_t index = resolve(start, stride > 0 ? lowest : highest);
       stride > 0 ? index < end : index > end; index += stride) {
    visit(index);
  }
}

}  // namespace

Value* find_entry(Heap& heap, Dict& dict, Value key) {
  for (auto& [other, value] : dict.entries) {
    if (equal(heap, key, other)) return &value;
  }
  return nullptr;
}

void set_entry(Heap& heap, Dict& dict, Value key, Value value) {
  if (Value* entry = find_entry(heap, dict, key)) {
    *entry = value;
  } else {
    dict.entries.emplace_back(key, value);
  }
}

std::vector<Value> iterate(Heap& heap, Value value) {
  heap.spend_steps(length(heap, value));
  if (value.list() != nullptr) return value.list()->items;
  std::vector<Value> items;
  if (value.dict() != nullptr) {
    for (const auto& entry : value.dict()->entries) items.push_back(entry.first);
  } else if (value.is_string()) {
    for (std::string_view rest = value.string(); !rest.empty();) {
      size_t size = 0;
      next_character(rest, size);
      items.emplace_back(rest.substr(0, size));
      rest.remove_prefix(size);
    }
  }
  return items;
}

std::vector<Value> entry_pairs(Heap& heap, Value dict) {
  if (dict.dict() == nullptr) dict.fail_expected("a dict");
  std::vector<Value> pairs;
  for (const auto& [key, value] : dict.dict()->entries) {
    pairs.push_back(heap.make_list({key, value}, List::Kind::kTuple));
  }
  return pairs;
}

int64_t length(Heap& heap, Value value) {
  if (value.is<Undefined>()) return 0;
  if (value.list() != nullptr) return std::ssize(value.list()->items);
  if (value.dict() != nullptr) return std::ssize(value.dict()->entries);
  if (!value.is_string()) value.fail_expected("a list, dict or string");
  heap.spend_bytes(value.string().size());
  return static_cast<int64_t>(count_characters(value.string()));
}

void sort_by_key(Heap& heap, std::vector<std::pair<Value, Value>>& entries, bool reverse) {
  // A list's merge sort stays in bounds even if NaN makes the order inconsistent.
  std::list sorted(entries.begin(), entries.end());
  sorted.sort([&](const auto& a, const auto& b) {
    return reverse ? less(heap, b.first, a.first) : less(heap, a.first, b.first);
  });
  entries.assign(sorted.begin(), sorted.end());
}

Value get_attribute(Heap& heap, Value object, std::string_view name) {
  if (object.dict() != nullptr && is_dict_method(name)) return Callable{};
  return get_item(heap, object, name);
}

Value get_item(Heap& heap, Value object, Value key) {
  object.require_defined();
  const std::string_view name = key.is_string() ? key.string() : "the item";
  if (object.is<Dict*>()) {
    if (const Value* value = find_entry(heap, **object.get_if<Dict*>(), key)) return *value;
    if (object.dict() != nullptr && is_dict_method(name)) return Callable{};
  } else if (object.is<const Loop*>()) {
    return loop_attribute(**object.get_if<const Loop*>(), name);
  } else if (key.is_integral() && (object.is_string() || object.list() != nullptr)) {
    const int64_t size = length(heap, object);
    const int64_t index = key.integer() < 0 ? key.integer() + size : key.integer();
    if (index < 0 || index >= size) return Undefined{name};
    if (object.list() != nullptr) return object.list()->items[index];
    return get_slice(heap, object, index, index + 1, None{});
  }
  return Undefined{name};
}

Value get_slice(Heap& heap, Value object, Value start, Value stop, Value step) {
  if (const List* list = object.list()) {
    std::vector<Value> items;
    for_each_index(std::ssize(list->items), start, stop, step,
                   [&](int64_t index) { items.push_back(list->items[index]); });
    return heap.make_list(std::move(items), list->kind);
  }
  if (!object.is_string()) object.fail_expected("a list or string to slice");
  const std::vector<uint32_t> offsets = character_offsets(heap, object.string());
  std::string text;
  for_each_index(std::ssize(offsets) - 1, start, stop, step, [&](int64_t index) {
    text += object.string().substr(offsets[index], offsets[index + 1] - offsets[index]);
  });
  return heap.make_string(std::move(text));
}

}  // namespace lockstep::jinja
