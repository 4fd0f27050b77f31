#include <algorithm>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/containers.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace lockstep::jinja {
namespace {

std::vector<Value>& self_items(const BuiltinCall& call) {
  if (call.self.list() == nullptr) call.self.fail_expected("a list");
  return call.self.list()->items;
}

Dict& self_dict(const BuiltinCall& call) {
  if (call.self.dict() == nullptr) call.self.fail_expected("a dict");
  return *call.self.dict();
}

template <StripSides kEnds>
Value strip_ends(const BuiltinCall& call) {
  return strip(call.heap, call.self.string(), call[0], kEnds);
}

template <LetterCase kStyle>
Value recased(const BuiltinCall& call) {
  return change_case(call.heap, call.self.string(), kStyle);
}

// The argument is a string or a tuple of them.
template <StripSides kEnds>
Value has_affix(const BuiltinCall& call) {
  const std::string_view text = call.self.string();
  const std::vector<Value> affixes =
      call[0].list() != nullptr ? iterate(call.heap, call[0]) : std::vector{call[0]};
  return std::any_of(affixes.begin(), affixes.end(), [&](Value affix) {
    call.heap.spend_bytes(affix.string().size());
    return kEnds == StripSides::kStart ? text.starts_with(affix.string())
                                       : text.ends_with(affix.string());
  });
}

template <StripSides kEnds>
Value remove_affix(const BuiltinCall& call) {
  const std::string_view text = call.self.string();
  const size_t size = has_affix<kEnds>(call).truthy() ? call[0].string().size() : 0;
  return text.substr(kEnds == StripSides::kStart ? size : 0, text.size() - size);
}

Value find(const BuiltinCall& call) {
  const size_t offset = find_text(call.heap, call.self.string(), call[0].string());
  if (offset == std::string_view::npos) return int64_t{-1};
  return length(call.heap, call.self.string().substr(0, offset));
}

Value occurrences(const BuiltinCall& call) {
  if (call.self.is_string()) {
    return length(call.heap, split(call.heap, call.self.string(), call[0].string(), None{})) - 1;
  }
  const std::vector<Value>& items = self_items(call);
  return static_cast<int64_t>(std::count_if(
      items.begin(), items.end(), [&](Value item) { return equal(call.heap, item, call[0]); }));
}

Value replace_parts(const BuiltinCall& call) {
  return replace(call.heap, call.self.string(), call[0].string(), call[1].string(), call[2]);
}

template <auto kSplit>
Value split_text(const BuiltinCall& call) {
  return kSplit(call.heap, call.self.string(), call[0], call[1]);
}

Value join_with(const BuiltinCall& call) {
  return join(call.heap, call.self.string(), iterate(call.heap, call[0]));
}

Value get(const BuiltinCall& call) {
  const Value* value = find_entry(call.heap, self_dict(call), call[0]);
  return value != nullptr ? *value : call.get_or(1, None{});
}

template <auto kField>
Value entry_fields(const BuiltinCall& call) {
  std::vector<Value> fields;
  for (const auto& entry : self_dict(call).entries) fields.push_back(entry.*kField);
  return call.heap.make_list(std::move(fields));
}

Value append(const BuiltinCall& call) {
  self_items(call).push_back(call[0]);
  return None{};
}

Value pop(const BuiltinCall& call) {
  std::vector<Value>& items = self_items(call);
  int64_t index = call.get_or(0, int64_t{-1}).integer();
  if (index < 0) index += std::ssize(items);
  if (index < 0 || index >= std::ssize(items)) fail_input("pop is out of range");
  call.heap.spend_steps(items.size() - index);
  const Value item = items[index];
  items.erase(items.begin() + index);
  return item;
}

Value cycle(const BuiltinCall& call) {
  if (!call.self.is<const Loop*>()) call.self.fail_expected("a loop");
  const std::vector<Value>& choices = call.arguments.positional;
  if (choices.empty()) fail_input("cycle needs an argument");
  return choices[(*call.self.get_if<const Loop*>())->index % choices.size()];
}

using Entry = std::pair<Value, Value>;

constexpr Builtin kMethods[] = {
    {"strip", "chars", strip_ends<StripSides::kBoth>},
    {"lstrip", "chars", strip_ends<StripSides::kStart>},
    {"rstrip", "chars", strip_ends<StripSides::kEnd>},
    {"lower", "", recased<LetterCase::kLower>},
    {"upper", "", recased<LetterCase::kUpper>},
    {"capitalize", "", recased<LetterCase::kCapitalized>},
    {"title", "", recased<LetterCase::kTitleOfMethod>},
    {"startswith", "prefix", has_affix<StripSides::kStart>},
    {"endswith", "suffix", has_affix<StripSides::kEnd>},
    {"removeprefix", "prefix", remove_affix<StripSides::kStart>},
    {"removesuffix", "suffix", remove_affix<StripSides::kEnd>},
    {"find", "sub", find},
    {"count", "sub", occurrences},
    {"replace", "old new count", replace_parts},
    {"split", "sep maxsplit", split_text<split>},
    {"rsplit", "sep maxsplit", split_text<split_from_end>},
    {"splitlines", "", [](const BuiltinCall& c) { return split_lines(c.heap, c.self.string()); }},
    {"join", "iterable", join_with},

    {"get", "key default", get},
    {"keys", "", entry_fields<&Entry::first>},
    {"values", "", entry_fields<&Entry::second>},
    {"items", "",
     [](const BuiltinCall& c) { return c.heap.make_list(entry_pairs(c.heap, c.self)); }},

    // transformers' sandbox forbids these two, but templates written for llama.cpp use them.
    {"append", "object", append},
    {"pop", "index", pop},

    {"cycle", "*", cycle},
};

}  // namespace

std::span<const Builtin> methods() {
  return kMethods;
}

}  // namespace lockstep::jinja
