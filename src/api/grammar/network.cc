#include "api/grammar/network.h"

#include <deque>
#include <numeric>

namespace lockstep::grammar {
namespace {

// An edge and its node, in the builder, in finish() and in the network.
constexpr int64_t kBytesPerEdge = 96;

// Lets each edge skip the nodes whose only edge is empty. A call at the end of a rule then leads
// straight to kRuleEnd, by which the parser knows a tail call.
void skip_empty_edges(Network& network) {
  const auto only_empty_edge = [&](NodeId node) -> Edge* {
    const std::span<const Edge> edges = network.edges_of(node);
    if (edges.size() != 1 || edges[0].kind != Edge::Kind::kEmpty) return nullptr;
    return &network.edges[network.first_edges[node.value]];
  };
  std::vector<Edge*> chain;
  for (Edge& edge : network.edges) {
    chain = {&edge};
    while (Edge* next = only_empty_edge(chain.back()->to)) chain.push_back(next);
    for (Edge* link : chain) link->to = chain.back()->to;
  }
}

}  // namespace

bool Network::can_finish(RuleId rule) const {
  const auto [start, max_count] = rules[rule.value];
  return min_count(start) < kUnbounded && min_count(start) <= max_count;
}

int64_t Network::bytes() const {
  return std::ssize(rules) * sizeof(Rule) + std::ssize(edges) * sizeof(Edge) +
         std::ssize(min_counts) * 2 * sizeof(int32_t);
}

RuleId NetworkBuilder::rule(int32_t max_count) {
  budget_.allocate(kBytesPerEdge);
  rules_.push_back({node(), max_count});
  return {static_cast<int32_t>(rules_.size() - 1)};
}

NodeId NetworkBuilder::add(NodeId from, Edge edge) {
  budget_.allocate(kBytesPerEdge);
  edges_.push_back({from, edge});
  return edge.to;
}

void NetworkBuilder::link_by_bytes(NodeId from, CharRange bytes, NodeId to) {
  add(from, {Edge::Kind::kByte,
             static_cast<uint8_t>(bytes.first),
             static_cast<uint8_t>(bytes.last),
             {},
             to});
}

NodeId NetworkBuilder::text(NodeId from, std::string_view bytes) {
  if (bytes.empty()) return add(from, {.to = node()});
  for (const uint8_t byte : bytes) from = add(from, {Edge::Kind::kByte, byte, byte, {}, node()});
  return from;
}

NodeId NetworkBuilder::character(NodeId from, const CharSet& set) {
  const NodeId end = node();
  for (const DigitRanges& spelling : utf8_spellings(set)) {
    NodeId at = from;
    for (const CharRange& bytes : spelling) {
      const NodeId next = &bytes == &spelling.back() ? end : node();
      link_by_bytes(at, bytes, next);
      at = next;
    }
  }
  return end;
}

NodeId NetworkBuilder::call(NodeId from, RuleId rule) {
  return add(from, {.kind = Edge::Kind::kCall, .rule = rule, .to = node()});
}

NodeId NetworkBuilder::count(NodeId from) {
  return add(from, {.kind = Edge::Kind::kCount, .to = node()});
}

// Shortest paths, backwards from kRuleEnd. A call becomes a way once its rule is known to finish.
void NetworkBuilder::find_min_counts(Network& network) {
  // For each node, as a linked list: the edges that are worth another look when its count falls.
  struct Watcher {
    const PlacedEdge* placed;
    int32_t next;
  };
  std::vector<Watcher> watchers;
  std::vector<int32_t> first_watchers(nodes_, -1);
  for (const PlacedEdge& placed : edges_) {
    const auto watch = [&](NodeId node) {
      watchers.push_back({&placed, first_watchers[node.value]});
      first_watchers[node.value] = static_cast<int32_t>(watchers.size() - 1);
    };
    watch(placed.edge.to);
    if (placed.edge.kind == Edge::Kind::kCall) watch(start_of(placed.edge.rule));
  }

  network.min_counts.assign(nodes_, kUnbounded);
  network.min_counts[kRuleEnd.value] = 0;
  for (std::deque<NodeId> fallen{kRuleEnd}; !fallen.empty(); fallen.pop_front()) {
    for (int32_t i = first_watchers[fallen.front().value]; i >= 0; i = watchers[i].next) {
      budget_.spend();
      const auto& [from, edge] = *watchers[i].placed;
      if (edge.kind == Edge::Kind::kCall && !network.can_finish(edge.rule)) continue;
      const int64_t through =
          int64_t{network.min_count(edge.to)} + (edge.kind == Edge::Kind::kCount ? 1 : 0);
      if (through >= network.min_count(from)) continue;
      network.min_counts[from.value] = static_cast<int32_t>(through);
      fallen.push_back(from);
    }
  }
}

Network NetworkBuilder::finish(RuleId root, const std::bitset<256>& writable) {
  std::erase_if(edges_, [&](const PlacedEdge& placed) {
    for (int byte = placed.edge.first; byte <= placed.edge.last; ++byte) {
      if (writable[byte]) return false;
    }
    return placed.edge.kind == Edge::Kind::kByte;
  });
  Network network{.root = root, .rules = rules_};
  find_min_counts(network);
  std::erase_if(edges_, [&](const PlacedEdge& placed) {
    return network.min_count(placed.edge.to) == kUnbounded ||
           (placed.edge.kind == Edge::Kind::kCall && !network.can_finish(placed.edge.rule));
  });

  // A counting sort, which moves each node's end down to its beginning.
  std::vector<int32_t>& first = network.first_edges;
  first.resize(nodes_ + 1);
  for (const PlacedEdge& placed : edges_) ++first[placed.from.value];
  std::partial_sum(first.begin(), first.end(), first.begin());
  network.edges.resize(edges_.size());
  for (const auto& [from, edge] : edges_) network.edges[--first[from.value]] = edge;
  skip_empty_edges(network);
  return network;
}

}  // namespace lockstep::grammar
