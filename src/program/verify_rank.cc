#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "program/access.h"
#include "program/exchange.h"
#include "program/verifier.h"

namespace lockstep {
namespace {

using Problem = std::optional<std::string>;

bool contains(const std::vector<BufferId>& buffers, BufferId buffer) {
  return std::find(buffers.begin(), buffers.end(), buffer) != buffers.end();
}

// Takes the ops of one pass of one rank, in order.
class PassChecker {
 public:
  PassChecker(const Layout& layout, const Program& program, std::span<const PassSpec> specs,
              int32_t pass)
      : layout_(layout),
        program_(program),
        tokens_(specs[pass].max_tokens),
        in_graph_(std::ranges::any_of(
            layout.graph_buckets, [&](int32_t size) { return choose_pass(specs, size) == pass; })),
        is_fallback_(pass == 0),
        written_(program.buffers.size()),
        largest_(largest_extents(layout, tokens_, 0)) {}

  Problem check_op(int32_t index) {
    const op::Any& body = program_.ops[index].body;
    if (const auto* finish = std::get_if<op::Finish>(&body)) {
      if (in_flight_.erase(finish->start) == 0) return "finishes nothing that has been started";
      return {};
    }
    if (const auto* pack = std::get_if<op::Pack>(&body)) {
      largest_ = largest_extents(layout_, tokens_, program_[pack->experts].cols);
    }
    const Access access = access_of(layout_, program_, body);
    for (const BufferId buffer : access.reads) {
      if (Problem problem = check_use(buffer, false)) return problem;
    }
    for (const BufferId buffer : access.writes) {
      if (Problem problem = check_use(buffer, true)) return problem;
      written_[buffer.value] = true;
    }
    if (Problem problem = uses_peer_memory(body) ? check_peer_memory(body) : Problem()) {
      return problem;
    }
    if (Problem problem = exchange_of(body) != nullptr ? check_exchange(index) : Problem()) {
      return problem;
    }
    if (group_of(body).valid()) in_flight_[index] = access;
    return {};
  }

  // Communication that lacks its Finish, or a Dispatch that lacks its Combine.
  std::optional<int32_t> unfinished() const {
    return in_flight_.empty() ? dispatch_ : in_flight_.begin()->first;
  }

 private:
  Problem check_use(BufferId id, bool writes) const {
    if (id.value >= std::ssize(program_.buffers)) return "uses a buffer that does not exist";
    const Buffer& buffer = program_[id];
    if (buffer.capacity < largest_.rows_of(buffer)) {
      return fmt::format("needs up to {} rows of {}, which holds {}", largest_.rows_of(buffer),
                         buffer.name, buffer.capacity);
    }
    if (writes && buffer.storage == Storage::kWeight) return "writes to the weight " + buffer.name;
    if (!writes && buffer.storage == Storage::kActivation && !written_[id.value]) {
      return fmt::format("reads {} before anything has written it", buffer.name);
    }
    for (const auto& [start, held] : in_flight_) {
      if (contains(held.writes, id) || (writes && contains(held.reads, id))) {
        return fmt::format("uses {} while {} still has it", buffer.name, program_.ops[start].name);
      }
    }
    return {};
  }

  Problem check_peer_memory(const op::Any& body) const {
    if (is_fallback_) return "uses peer memory in the pass that must do without it";
    const Group& group = layout_.groups[group_of(body).value];
    if (group.size() > kMostPeers ||
        layout_.node_of(group.members.front()) != layout_.node_of(group.members.back())) {
      return "uses peer memory in a group that spans nodes or has too many ranks";
    }
    const auto* start = std::get_if<op::Start>(&body);
    if (start != nullptr && (start->pattern != op::Pattern::kAllReduce ||
                             tokens_ * program_[start->in].row_bytes() > kMostPeerSumBytes)) {
      return "is no all-reduce that fits into peer memory";
    }
    return {};
  }

  // Dispatches and Combines must alternate, since each layer's reuse the same counts and slots.
  Problem check_exchange(int32_t index) {
    const op::Any& body = program_.ops[index].body;
    const op::Exchange& exchange = *exchange_of(body);
    const int64_t share = ceil_div(tokens_, layout_.lane_width);
    if (exchange.capacity < share) {
      return fmt::format("has a capacity of {} tokens, and may have to send {}", exchange.capacity,
                         share);
    }
    if (in_graph_ && exchange.form == ExchangeForm::kCounted) {
      return "needs the host to count, which it cannot do inside a graph";
    }
    const std::optional<int32_t> open = std::exchange(dispatch_, std::nullopt);
    if (std::holds_alternative<op::Dispatch>(body)) {
      if (open) return fmt::format("dispatches before {} is combined", program_.ops[*open].name);
      dispatch_ = index;
    } else if (!open || in_flight_.contains(*open) ||
               *exchange_of(program_.ops[*open].body) != exchange) {
      return "follows no finished dispatch of the same form, group and capacity";
    }
    return {};
  }

  const Layout& layout_;
  const Program& program_;
  int32_t tokens_;
  bool in_graph_;
  bool is_fallback_;
  std::vector<bool> written_;
  Extents largest_;
  std::map<int32_t, Access> in_flight_;  // By the index of the op that began it.
  std::optional<int32_t> dispatch_;      // The one that awaits its Combine.
};

}  // namespace

std::optional<Violation> verify_rank(const Layout& layout, const Program& program) {
  const auto violation = [&](int32_t op, const std::string& problem) {
    return Violation{
        {program.rank},
        fmt::format("rank {} at {} {}", program.rank.value, program.ops[op].name, problem)};
  };
  const std::vector<PassSpec> specs = layout.passes();
  for (int32_t pass = 0; pass < std::ssize(specs); ++pass) {
    PassChecker checker(layout, program, specs, pass);
    const Range ops = program.pass(pass);
    for (auto op = static_cast<int32_t>(ops.begin); op < ops.end; ++op) {
      if (const Problem problem = checker.check_op(op)) return violation(op, *problem);
    }
    if (const auto op = checker.unfinished()) return violation(*op, "is never finished");
  }
  return {};
}

}  // namespace lockstep
