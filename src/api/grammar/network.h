#pragma once

#include <bitset>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "api/grammar/budget.h"
#include "api/grammar/regex/char_set.h"
#include "api/grammar/regex/regex.h"
#include "base/ids.h"

// A grammar as a recursive transition network: each rule is an automaton whose edges read a byte or
// call a rule. Every kind of grammar that a request can name is compiled to this.
namespace lockstep::grammar {

using NodeId = Id<struct NodeTag>;
using RuleId = Id<struct RuleTag>;

inline constexpr NodeId kRuleEnd{0};  // Every rule ends in this node, which has no edges.

struct Edge {
  enum class Kind : uint8_t {
    kByte,  // Reads one from `first` to `last`.
    kCall,
    kEmpty,
    kCount,  // Reads nothing, and counts towards its rule's max_count.
  };

  Kind kind = Kind::kEmpty;
  uint8_t first = 0;
  uint8_t last = 0;
  RuleId rule;  // Of a kCall.
  NodeId to;
};

struct Rule {
  NodeId start;
  // The most kCount edges on a path through it: characters, items, members or repetitions.
  int32_t max_count = kUnbounded;
};

// It has no dead end: from wherever its edges lead, with min_count() left, the rule can be
// finished.
struct Network {
  RuleId root;
  std::vector<Rule> rules;
  std::vector<Edge> edges;           // Ordered by the node that they leave.
  std::vector<int32_t> first_edges;  // Of each node, and then the number of all.
  // For each node, the fewest kCount edges on a path to kRuleEnd; kUnbounded if there is no path.
  std::vector<int32_t> min_counts;

  std::span<const Edge> edges_of(NodeId node) const {
    return {edges.data() + first_edges[node.value], edges.data() + first_edges[node.value + 1]};
  }
  int32_t min_count(NodeId node) const { return min_counts[node.value]; }
  bool can_finish(RuleId rule) const;
  int64_t bytes() const;
};

class NetworkBuilder {
 public:
  explicit NetworkBuilder(Budget& budget) : budget_(budget) {}

  NodeId node() { return {nodes_++}; }
  RuleId rule(int32_t max_count = kUnbounded);
  NodeId start_of(RuleId rule) const { return rules_[rule.value].start; }

  void link(NodeId from, NodeId to) { add(from, {.to = to}); }
  void link_by_bytes(NodeId from, CharRange bytes, NodeId to);
  // These add a path that leaves `from`, and return the new node in which it ends.
  NodeId text(NodeId from, std::string_view bytes);
  NodeId character(NodeId from, const CharSet& set);  // In UTF-8.
  NodeId call(NodeId from, RuleId rule);
  NodeId count(NodeId from);

  // Leaves out every edge after which its rule cannot be finished with `writable` bytes alone.
  Network finish(RuleId root, const std::bitset<256>& writable);

 private:
  struct PlacedEdge {
    NodeId from;
    Edge edge;
  };

  NodeId add(NodeId from, Edge edge);
  void find_min_counts(Network& network);

  Budget& budget_;
  int32_t nodes_ = 1;
  std::vector<Rule> rules_;
  std::vector<PlacedEdge> edges_;
};

}  // namespace lockstep::grammar
