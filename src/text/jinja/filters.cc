#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include "text/jinja/builtins.h"
#include "text/jinja/containers.h"
#include "text/jinja/json_values.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace lockstep::jinja {
namespace {

constexpr std::string_view kEmpty;
constexpr std::string_view kSpace = " ";
constexpr List::Kind kGenerator = List::Kind::kGenerator;

std::string_view self_text(const BuiltinCall& call) {
  return to_text(call.heap, call.self);
}

template <class Number>
std::optional<Number> parse_number(Heap& heap, Value value) {
  if (!value.is_string()) return std::nullopt;
  heap.spend_bytes(value.string().size());
  std::string_view text = trim(value.string());
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

std::optional<double> self_number(const BuiltinCall& call) {
  call.self.require_defined();
  return call.self.is_number() ? call.self.number() : parse_number<double>(call.heap, call.self);
}

Value to_float(const BuiltinCall& call) {
  const std::optional<double> number = self_number(call);
  return number ? *number : call.get_or(0, 0.0);
}

Value to_int(const BuiltinCall& call) {
  if (call.self.is_integral()) return call.self.integer();
  if (const auto integer = parse_number<int64_t>(call.heap, call.self)) return *integer;
  const std::optional<double> number = self_number(call);
  if (!number || !(std::abs(*number) < 0x1p63)) return call.get_or(0, int64_t{0});
  return static_cast<int64_t>(*number);
}

Value absolute(const BuiltinCall& call) {
  return apply(call.heap, Operator::kMultiply, call.self, int64_t{call.self.number() < 0 ? -1 : 1});
}

Value or_default(const BuiltinCall& call) {
  const bool missing = call.self.is<Undefined>() || (call[1].truthy() && !call.self.truthy());
  return missing ? call.get_or(0, kEmpty) : call.self;
}

// An indent is a string, or a number of spaces.
std::string_view indent_text(Heap& heap, Value indent) {
  return (indent.is_string() ? indent : apply(heap, Operator::kMultiply, kSpace, indent)).string();
}

Value indent(const BuiltinCall& call) {
  Heap& heap = call.heap;
  const std::string_view prefix = indent_text(heap, call.get_or(0, int64_t{4}));
  const Value text = heap.make_string(std::string(call.self.string()) + '\n');
  const std::vector<Value>& lines = split_lines(heap, text.string()).list()->items;
  std::string result;
  for (const Value& line : lines) {
    const bool first = &line == lines.data();
    if (!first) result += '\n';
    if (first ? call[1].truthy() : line.truthy() || call[2].truthy()) heap.append(result, prefix);
    heap.append(result, line.string());
  }
  return heap.make_string(std::move(result));
}

Value tojson(const BuiltinCall& call) {
  JsonStyle style = {.ensure_ascii = call[0].truthy(), .sort_keys = call[3].truthy()};
  if (!call[1].is_absent()) {
    style.indent = indent_text(call.heap, call[1]);
    style.item_separator = ",";
  }
  if (!call[2].is_absent()) {
    style.item_separator = get_item(call.heap, call[2], int64_t{0}).string();
    style.key_separator = get_item(call.heap, call[2], int64_t{1}).string();
  }
  return to_json(call.heap, call.self, style);
}

// Follows an `attribute` argument, such as "function.name" or 0. An absent one gives the item.
Value follow(Heap& heap, Value item, Value path, Value fallback = {}) {
  const auto enter = [&](Value key) {
    item = get_item(heap, item, key);
    if (item.is<Undefined>() && !fallback.is_absent()) item = fallback;
  };
  if (!path.is_string()) {
    if (!path.is_absent()) enter(path);
    return item;
  }
  for (const Value& part :
       split(heap, path.string(), std::string_view("."), None{}).list()->items) {
    const std::optional<int64_t> index = parse_number<int64_t>(heap, part);
    enter(index ? *index : part);
  }
  return item;
}

std::vector<Value> follow_each(const BuiltinCall& call, Value path) {
  std::vector<Value> items = iterate(call.heap, call.self);
  for (Value& item : items) item = follow(call.heap, item, path);
  return items;
}

Value sort_key(Heap& heap, Value item, Value path, Value case_sensitive) {
  const Value key = follow(heap, item, path);
  return key.is_string() && !case_sensitive.truthy()
             ? change_case(heap, key.string(), LetterCase::kLower)
             : key;
}

Value sorted(Heap& heap, std::vector<Value> items, Value path, Value case_sensitive, bool reverse) {
  std::vector<std::pair<Value, Value>> keyed;
  keyed.reserve(items.size());
  for (const Value& item : items)
    keyed.emplace_back(sort_key(heap, item, path, case_sensitive), item);
  sort_by_key(heap, keyed, reverse);
  for (size_t i = 0; i < items.size(); ++i) items[i] = keyed[i].second;
  return heap.make_list(std::move(items));
}

Value sort(const BuiltinCall& call) {
  return sorted(call.heap, iterate(call.heap, call.self), call[2], call[1], call[0].truthy());
}

Value dictsort(const BuiltinCall& call) {
  const int64_t field = call[1].is_string() && call[1].string() == "value" ? 1 : 0;
  return sorted(call.heap, entry_pairs(call.heap, call.self), field, call[0], call[2].truthy());
}

template <bool kLargest>
Value extreme(const BuiltinCall& call) {
  const Value items = sorted(call.heap, iterate(call.heap, call.self), call[1], call[0], kLargest);
  return get_item(call.heap, items, int64_t{0});
}

Value unique(const BuiltinCall& call) {
  Dict& seen = *call.heap.make_dict();
  std::vector<Value> items;
  for (const Value& item : iterate(call.heap, call.self)) {
    set_entry(call.heap, seen, sort_key(call.heap, item, call[1], call[0]), None{});
    if (seen.entries.size() > items.size()) items.push_back(item);
  }
  return call.heap.make_list(std::move(items), kGenerator);
}

Value sum(const BuiltinCall& call) {
  Value total = call.get_or(1, int64_t{0});
  for (const Value& item : follow_each(call, call[0])) {
    total = apply(call.heap, Operator::kAdd, total, item);
  }
  return total;
}

Value join_items(const BuiltinCall& call) {
  return join(call.heap, to_text(call.heap, call[0]), follow_each(call, call[1]));
}

Value to_list(const BuiltinCall& call) {
  return call.heap.make_list(iterate(call.heap, call.self));
}

template <int64_t kIndex>
Value item_at(const BuiltinCall& call) {
  return get_item(call.heap, call.self.list() != nullptr ? call.self : to_list(call), kIndex);
}

Value reverse(const BuiltinCall& call) {
  const Value sequence = call.self.is_string()
                             ? call.self
                             : call.heap.make_list(iterate(call.heap, call.self), kGenerator);
  return get_slice(call.heap, sequence, None{}, None{}, int64_t{-1});
}

Value items(const BuiltinCall& call) {
  if (call.self.is<Undefined>()) return call.heap.make_list({}, kGenerator);
  return call.heap.make_list(entry_pairs(call.heap, call.self), kGenerator);
}

// Calls the built-in that the argument at `index` names, with the arguments after that one.
Value call_named(const BuiltinCall& call, Builtin::Kind kind, size_t index, Value item) {
  const std::vector<Value>& positional = call.arguments.positional;
  return find_builtin(kind, call[index].string())
      .call(call.heap, item,
            {{positional.begin() + index + 1, positional.end()}, call.arguments.keywords});
}

// `map` and `select` take anything false, None included, for an empty list.
std::vector<Value> items_if_any(const BuiltinCall& call) {
  return call.self.truthy() ? iterate(call.heap, call.self) : std::vector<Value>();
}

Value map(const BuiltinCall& call) {
  std::vector<Value> items = items_if_any(call);
  for (Value& item : items) {
    if (call.arguments.positional.empty()) {
      call.keyword("attribute").require_defined();
      item = follow(call.heap, item, call.keyword("attribute"), call.keyword("default"));
    } else {
      item = call_named(call, Builtin::Kind::kFilter, 0, item);
    }
  }
  return call.heap.make_list(std::move(items), kGenerator);
}

template <bool kKeep, bool kByAttribute>
Value select(const BuiltinCall& call) {
  constexpr size_t kTestIndex = kByAttribute ? 1 : 0;
  std::vector<Value> items = items_if_any(call);
  std::erase_if(items, [&](Value item) {
    if (kByAttribute) item = follow(call.heap, item, call[0]);
    if (call.arguments.positional.size() > kTestIndex) {
      item = call_named(call, Builtin::Kind::kTest, kTestIndex, item);
    }
    return item.truthy() != kKeep;
  });
  return call.heap.make_list(std::move(items), kGenerator);
}

template <LetterCase kStyle>
Value in_case(const BuiltinCall& call) {
  return change_case(call.heap, self_text(call), kStyle);
}

Value count(const BuiltinCall& call) {
  return length(call.heap, call.self);
}

Value to_string(const BuiltinCall& call) {
  return self_text(call);
}

Value replace_text(const BuiltinCall& call) {
  return replace(call.heap, self_text(call), to_text(call.heap, call[0]),
                 to_text(call.heap, call[1]), call[2]);
}

constexpr Builtin kFilters[] = {
    {"abs", "", absolute},
    {"capitalize", "", in_case<LetterCase::kCapitalized>},
    {"count", "", count},
    {"d", "default_value boolean", or_default},
    {"default", "default_value boolean", or_default},
    {"dictsort", "case_sensitive by reverse", dictsort},
    {"first", "", item_at<0>},
    {"float", "default", to_float},
    // Not in transformers, but templates written for llama.cpp use it.
    {"from_json", "", [](const BuiltinCall& c) { return from_json_text(c.heap, c.self.string()); }},
    {"indent", "width first blank", indent},
    {"int", "default", to_int},
    {"items", "", items},
    {"join", "d attribute", join_items},
    {"last", "", item_at<-1>},
    {"length", "", count},
    {"list", "", to_list},
    {"lower", "", in_case<LetterCase::kLower>},
    {"map", "*", map},
    {"max", "case_sensitive attribute", extreme<true>},
    {"min", "case_sensitive attribute", extreme<false>},
    {"reject", "*", select<false, false>},
    {"rejectattr", "*", select<false, true>},
    {"replace", "old new count", replace_text},
    {"reverse", "", reverse},
    {"safe", "", to_string},
    {"select", "*", select<true, false>},
    {"selectattr", "*", select<true, true>},
    {"sort", "reverse case_sensitive attribute", sort},
    {"string", "", to_string},
    {"sum", "attribute start", sum},
    {"title", "", in_case<LetterCase::kTitleOfFilter>},
    {"tojson", "ensure_ascii indent separators sort_keys", tojson},
    {"trim", "chars",
     [](const BuiltinCall& c) { return strip(c.heap, self_text(c), c[0], StripSides::kBoth); }},
    {"unique", "case_sensitive attribute", unique},
    {"upper", "", in_case<LetterCase::kUpper>},
};

}  // namespace

std::span<const Builtin> filters() {
  return kFilters;
}

}  // namespace lockstep::jinja
