#include <ctime>
#include <string>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/containers.h"
#include "text/jinja/printing.h"
#include "text/utf8.h"

namespace lockstep::jinja {
namespace {

constexpr size_t kMaxRange = 100'000;  // As in Jinja's sandbox.

Value range(const BuiltinCall& call) {
  const bool has_start = !call[1].is<Undefined>();
  const int64_t stop = call[has_start ? 1 : 0].integer();
  const int64_t step = call.get_or(2, int64_t{1}).integer();
  if (step == 0) fail_input("a range's step is zero");
  std::vector<Value> items;
  for (int64_t next = has_start ? call[0].integer() : 0; step > 0 ? next < stop : next > stop;) {
    if (items.size() == kMaxRange) fail_input("a range has more than {} items", kMaxRange);
    items.emplace_back(next);
    if (__builtin_add_overflow(next, step, &next)) break;
  }
  return call.heap.make_list(std::move(items));
}

template <bool kNamespace>
Value make_dict(const BuiltinCall& call) {
  Heap& heap = call.heap;
  Dict* dict = heap.make_dict();
  dict->is_namespace = kNamespace;
  for (const Value& source : call.arguments.positional) {
    for (const Value& pair :
         source.dict() != nullptr ? entry_pairs(heap, source) : iterate(heap, source)) {
      set_entry(heap, *dict, get_item(heap, pair, int64_t{0}), get_item(heap, pair, int64_t{1}));
    }
  }
  for (const auto& [name, value] : call.arguments.keywords) set_entry(heap, *dict, name, value);
  return dict;
}

Value raise_exception(const BuiltinCall& call) {
  fail_input("{}", to_text(call.heap, call[0]));
}

Value strftime_now(const BuiltinCall& call) {
  const std::time_t now = std::time(nullptr);
  std::tm local = {};
  localtime_r(&now, &local);
  char text[1024];
  call.heap.spend_bytes(sizeof(text) + call[0].string().size());
  const std::string format(call[0].string());
  const size_t size = std::strftime(text, sizeof(text), format.c_str(), &local);
  return call.heap.make_string(repair_utf8({text, size}));
}

constexpr Builtin kFunctions[] = {
    {"dict", "*", make_dict<false>},
    {"namespace", "*", make_dict<true>},
    {"raise_exception", "message", raise_exception},
    {"range", "start stop step", range},
    {"strftime_now", "format", strftime_now},
};

}  // namespace

std::span<const Builtin> functions() {
  return kFunctions;
}

}  // namespace lockstep::jinja
