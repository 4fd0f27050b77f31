#include "api/grammar/parser.h"

#include <algorithm>

#include "base/random.h"

namespace lockstep::grammar {
namespace {

constexpr int64_t kBytesPerItem = 96;  // While its state is being built.

template <class T>
void sort_unique(std::vector<T>& values) {
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

}  // namespace

ParseState Parser::start(Budget& budget) {
  const Rule& root = network_.rules[network_.root.value];
  begin_state();
  add({root.start, network_.root, kOutside, root.max_count});
  return finish_state(budget);
}

ParseState Parser::read(ParseState state, uint8_t byte, Budget& budget) {
  const State& from = states_[state.value];
  if (from.table && (*from.table)[byte] != kUnknown) return (*from.table)[byte];
  begin_state();
  budget.spend(1 + std::ssize(from.after_bytes));
  for (auto [first, last, item] : from.after_bytes) {
    if (item.origin == kHere) item.origin = state;
    if (first <= byte && byte <= last) add(item);
  }
  return finish_state(budget);
}

// Fills in the whole run of bytes around this one that the same items read.
ParseState Parser::fill_table(ParseState state, uint8_t byte, Budget& budget) {
  const ParseState target = read(state, byte, budget);
  State& from = states_[state.value];
  int low = 0;
  int high = 255;
  for (const AfterByte& after : from.after_bytes) {
    for (const int boundary : {int{after.first}, after.last + 1}) {
      if (boundary <= byte) low = std::max(low, boundary);
      if (boundary > byte) high = std::min(high, boundary - 1);
    }
  }
  if (!from.table) {
    from.table = std::make_unique<Table>();
    from.table->fill(kUnknown);
    bytes_ += sizeof(Table);
  }
  std::fill(from.table->begin() + low, from.table->begin() + high + 1, target);
  return target;
}

void Parser::begin_state() {
  building_.after_bytes.clear();
  building_.after_rules.clear();
  building_.is_complete = false;
  seen_.clear();
  to_expand_.clear();
  matched_empty_.clear();
}

void Parser::add(Item item) {
  if (item.count_left < network_.min_count(item.node)) return;
  if (seen_.insert(item).second) to_expand_.push_back(item);
}

ParseState Parser::finish_state(Budget& budget) {
  if (to_expand_.empty()) return {};
  while (!to_expand_.empty()) {
    for (; most_items_ < seen_.size(); ++most_items_) budget.allocate(kBytesPerItem);
    const Item item = to_expand_.back();
    to_expand_.pop_back();
    item.node == kRuleEnd ? complete(item, budget) : expand(item, budget);
  }
  return intern();
}

void Parser::expand(Item item, Budget& budget) {
  for (const Edge& edge : network_.edges_of(item.node)) {
    budget.spend();
    Item after = item;
    after.node = edge.to;
    if (edge.kind == Edge::Kind::kCount && after.count_left != kUnbounded) --after.count_left;
    if (after.count_left < network_.min_count(after.node)) continue;
    if (edge.kind == Edge::Kind::kByte) {
      building_.after_bytes.push_back({edge.first, edge.last, after});
    } else if (edge.kind != Edge::Kind::kCall) {
      add(after);
    } else if (const Rule& callee = network_.rules[edge.rule.value]; edge.to == kRuleEnd) {
      add({callee.start, item.rule, item.origin, callee.max_count});
    } else {
      building_.after_rules.push_back({edge.rule, after});
      add({callee.start, edge.rule, kHere, callee.max_count});
      if (matched_empty_.contains(edge.rule)) add(after);
    }
  }
}

void Parser::complete(Item item, Budget& budget) {
  if (item.origin == kOutside) {
    building_.is_complete = true;
  } else if (item.origin == kHere) {
    if (!matched_empty_.insert(item.rule).second) return;
    budget.spend(1 + std::ssize(building_.after_rules));
    for (const AfterRule& caller : building_.after_rules) {
      if (caller.rule == item.rule) add(caller.item);
    }
  } else {
    const std::vector<AfterRule>& callers = states_[item.origin.value].after_rules;
    for (AfterRule caller : std::ranges::equal_range(callers, item.rule, {}, &AfterRule::rule)) {
      budget.spend();
      if (caller.item.origin == kHere) caller.item.origin = item.origin;
      add(caller.item);
    }
  }
}

ParseState Parser::intern() {
  sort_unique(building_.after_bytes);
  sort_unique(building_.after_rules);
  uint64_t hash = 0;
  const auto mix = [&](const Item& item) {
    hash = random_bits(random_bits(hash + item.node.value, item.origin.value), item.count_left);
  };
  for (const AfterByte& after : building_.after_bytes) mix(after.item);
  for (const AfterRule& after : building_.after_rules) mix(after.item);

  for (auto [known, end] = by_hash_.equal_range(hash); known != end; ++known) {
    const State& state = states_[known->second.value];
    if (state.is_complete == building_.is_complete && state.after_bytes == building_.after_bytes &&
        state.after_rules == building_.after_rules) {
      return known->second;
    }
  }
  const ParseState id{static_cast<int32_t>(states_.size())};
  states_.push_back({nullptr, building_.after_bytes, building_.after_rules, building_.is_complete});
  by_hash_.emplace(hash, id);
  bytes_ += 3 * sizeof(State) + building_.after_bytes.size() * sizeof(AfterByte) +
            building_.after_rules.size() * sizeof(AfterRule);
  return id;
}

}  // namespace lockstep::grammar
