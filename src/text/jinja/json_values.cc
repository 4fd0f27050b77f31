#include "text/jinja/json_values.h"

#include <utility>

#include "base/json.h"
#include "text/json_budget.h"
#include "text/utf8.h"

namespace lockstep::jinja {

Value from_json(Heap& heap, const Json& json) {
  const DepthGuard level = heap.descend();
  if (json.is_string()) return heap.make_string(repair_utf8(json.get_ref<const std::string&>()));
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number()) {
    const bool is_huge = json.is_number_unsigned() && !std::in_range<int64_t>(json.get<uint64_t>());
    return json.is_number_float() || is_huge ? Value(json.get<double>())
                                             : Value(json.get<int64_t>());
  }
  if (json.is_array()) {
    std::vector<Value> items;
    for (const Json& item : json) items.push_back(from_json(heap, item));
    return heap.make_list(std::move(items));
  }
  if (!json.is_object()) return None{};
  Dict* dict = heap.make_dict();
  for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
    dict->entries.emplace_back(heap.make_string(repair_utf8(key)), from_json(heap, value));
  }
  return dict;
}

Value from_json_text(Heap& heap, std::string_view text) {
  heap.spend_steps(text.size() / 2);
  return from_json(heap,
                   JsonBudget(JsonBudget::kChatBytes).parse(text, "the text given to from_json"));
}

}  // namespace lockstep::jinja
