// The items of an array, without its brackets.
#include <algorithm>
#include <bit>

#include "api/grammar/json/json_rules.h"
#include "base/error.h"
#include "base/json.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMostUniqueChoices = 12;  // The rule has a node for each subset of them.

// What an array's items so far mean for those to come.
struct ArrayProgress {
  size_t items = 0;            // Up to the number from which more make no difference.
  std::vector<int32_t> found;  // For each of the shape's `contains`.

  auto operator<=>(const ArrayProgress&) const = default;
};

struct NextItem {
  AllOf value;
  ArrayProgress after;
};

bool may_end(const ArrayShape& shape, const ArrayProgress& progress) {
  for (size_t i = 0; i < shape.contains.size(); ++i) {
    if (progress.found[i] < shape.contains[i].least) return false;
  }
  return std::cmp_greater_equal(progress.items, shape.min_items);
}

// For each `contains`, an item either counts or does not.
std::vector<NextItem> next_items(const ArrayShape& shape, const ArrayProgress& progress,
                                 Budget& budget) {
  std::vector<NextItem> ways{{shape.item(progress.items), progress}};
  for (size_t i = 0; i < shape.contains.size(); ++i) {
    const auto& [item, from, least, most] = shape.contains[i];
    const bool is_limited = most != kUnbounded;
    if (progress.items < from || (!is_limited && progress.found[i] >= least)) continue;
    for (size_t way = ways.size(); way-- > 0;) {
      budget.allocate(sizeof(NextItem) + shape.contains.size() * sizeof(Subschema));
      if (progress.found[i] < most) {
        ways.push_back({both(ways[way].value, {item}), ways[way].after});
        ++ways.back().after.found[i];
      }
      if (is_limited) ways[way].value = both(std::move(ways[way].value), {!item});
    }
  }
  return ways;
}

}  // namespace

NodeId JsonRules::add_items(NodeId from, const ArrayShape& shape) {
  if (shape.not_unique_keyword != nullptr) {
    document_.cannot_enforce(*shape.not_unique_keyword,
                             "under not, if, or a oneOf whose branches overlap");
  }
  if (shape.unique_keyword != nullptr && shape.max_items > 1) {
    const auto choices = few_spellings(shape.later_items);
    if (choices && shape.first_items.empty() && shape.contains.empty()) {
      return network_.call(from, unique_items_rule(shape, *choices));
    }
    document_.cannot_enforce(
        *shape.unique_keyword,
        fmt::format("unless each item is one of at most {} constants", kMostUniqueChoices));
  }
  return network_.call(from, items_rule(shape));
}

RuleId JsonRules::items_rule(const ArrayShape& shape) {
  size_t enough =
      std::max<size_t>({shape.first_items.size(), static_cast<size_t>(shape.min_items), 1});
  for (const ArrayShape::Contains& wanted : shape.contains) enough = std::max(enough, wanted.from);
  const RuleId rule = network_.rule(shape.max_items);
  std::vector<ArrayProgress> to_write{{0, std::vector<int32_t>(shape.contains.size())}};
  std::map<ArrayProgress, NodeId> nodes{{to_write[0], network_.start_of(rule)}};
  while (!to_write.empty()) {
    const ArrayProgress progress = std::move(to_write.back());
    to_write.pop_back();
    NodeId at = nodes[progress];
    if (may_end(shape, progress)) network_.link(at, kRuleEnd);
    at = network_.count(at);
    if (progress.items > 0) at = add_mark(at, ",", style_.gap);
    for (NextItem& next : next_items(shape, progress, budget_)) {
      next.after.items = std::min(progress.items + 1, enough);
      NodeId& to = nodes[next.after];
      if (!to.valid()) {
        to = network_.node();
        to_write.push_back(std::move(next.after));
      }
      network_.link(regexes_.add(network_.call(at, rule_of(next.value)), style_.blank), to);
    }
  }
  return rule;
}

// `choices` spell different values.
RuleId JsonRules::unique_items_rule(const ArrayShape& shape,
                                    const std::vector<std::string>& choices) {
  std::vector<RuleId> items;
  for (const std::string& choice : choices) {
    const NodeId start = network_.start_of(items.emplace_back(network_.rule()));
    network_.link(regexes_.add(network_.text(start, choice), style_.blank), kRuleEnd);
  }
  const RuleId rule = network_.rule(shape.max_items);
  std::vector<NodeId> nodes(size_t{1} << choices.size());  // By the set of those used.
  std::ranges::generate(nodes, [&] { return network_.node(); });
  network_.link(network_.start_of(rule), nodes[0]);
  for (size_t used = 0; used < nodes.size(); ++used) {
    if (std::popcount(used) >= shape.min_items) network_.link(nodes[used], kRuleEnd);
    NodeId at = network_.count(nodes[used]);
    if (used != 0) at = add_mark(at, ",", style_.gap);
    for (size_t i = 0; i < items.size(); ++i) {
      if ((used >> i & 1) == 0)
        network_.link(network_.call(at, items[i]), nodes[used | size_t{1} << i]);
    }
  }
  return rule;
}

// The JSON of each value that `schemas` allow, if those are a few, and none is an array or object.
std::optional<std::vector<std::string>> JsonRules::few_spellings(const AllOf& schemas) {
  const JsonValueSet values = schema_.values(schemas);
  if (!values.arrays.empty() || !values.objects.empty()) return std::nullopt;
  auto spellings = pool_.strings(pool_.all_of({values.numbers, any_number_}), kMostUniqueChoices);
  const auto strings = pool_.strings(values.strings, kMostUniqueChoices);
  if (!spellings || !strings) return std::nullopt;
  for (const std::string& text : *strings) spellings->push_back(dump_json(text));
  for (const auto& [word, text] : kJsonWords) {
    if ((values.words & word) != 0) spellings->emplace_back(text);
  }
  return spellings->size() <= kMostUniqueChoices ? spellings : std::nullopt;
}

}  // namespace lockstep::grammar
