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

// A bit for each half of an activation.
int halves_of(MicroBatch part) {
  return part == MicroBatch::kWhole ? 3 : static_cast<int>(part);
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
            layout.graphs(),
            [&](GraphShape graph) { return choose_pass(specs, graph.tokens(), true) == pass; })),
        is_fallback_(pass == 0),
        moves_experts_(specs[pass].moves_experts),
        overlaps_(specs[pass].overlap_tokens > 0),
        written_(program.buffers.size()),
        largest_(largest_extents(layout, tokens_, 0)) {}

  Problem check_op(int32_t index) {
    const op::Any& body = program_.ops[index].body;
    if (Problem problem = enter_round(program_.ops[index].round)) return problem;
    part_ = program_.ops[index].micro_batch;
    if (part_ != MicroBatch::kWhole && !overlaps_) return "has a micro-batch in a pass without any";
    if (const auto* finish = std::get_if<op::Finish>(&body)) {
      if (in_flight_.erase(finish->start) == 0) return "finishes nothing that has been started";
      if (program_.ops[finish->start].micro_batch != part_)
        return "finishes for another micro-batch";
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
      if (program_[buffer].storage == Storage::kWeight && !moves_experts_) {
        return "writes to the weight " + program_[buffer].name;
      }
      written_[buffer.value] |= halves_of(part_);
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
    if (!in_flight_.empty()) return in_flight_.begin()->first;
    for (const auto& [part, open] : dispatches_) {
      if (!open.empty()) return open.back();
    }
    return {};
  }

 private:
  // A step may stop before any round.
  Problem enter_round(int32_t round) {
    if (round < round_) return "comes after an op of a later draft round";
    if (std::exchange(round_, round) == round) return {};
    const std::optional<int32_t> open = unfinished();
    if (!open) return {};
    return fmt::format("begins a draft round before {} has ended", program_.ops[*open].name);
  }

  Problem check_use(BufferId id, bool writes) const {
    if (id.value >= std::ssize(program_.buffers)) return "uses a buffer that does not exist";
    const Buffer& buffer = program_[id];
    if (buffer.capacity < largest_.rows_of(buffer)) {
      return fmt::format("needs up to {} rows of {}, which holds {}", largest_.rows_of(buffer),
                         buffer.name, buffer.capacity);
    }
    if (!writes && buffer.storage == Storage::kActivation &&
        (halves_of(part_) & ~written_[id.value]) != 0) {
      return fmt::format("reads {} before anything has written it", buffer.name);
    }
    const bool has_halves = buffer.storage == Storage::kActivation;
    if (has_halves && part_ != MicroBatch::kWhole &&
        (buffer.rows == Rows::kFixed || buffer.rows == Rows::kSamples)) {
      return fmt::format("uses {}, which has no rows for each micro-batch", buffer.name);
    }
    for (const auto& [start, held] : in_flight_) {
      if (has_halves && (halves_of(program_.ops[start].micro_batch) & halves_of(part_)) == 0)
        continue;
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

  // A hop's Dispatches and Combines must alternate, since each layer's reuse the same counts and
  // places. The hop within a node lies between those of the rail.
  Problem check_exchange(int32_t index) {
    const op::Any& body = program_.ops[index].body;
    const op::Exchange& exchange = *exchange_of(body);
    const bool second_hop = exchange.hop == op::Hop::kNode;
    const int64_t share =
        ceil_div(tokens_, layout_.lane_width) * (second_hop ? layout_.rail_nodes : 1);
    if (exchange.capacity < share) {
      return fmt::format("has a capacity of {} tokens, and may have to send {}", exchange.capacity,
                         share);
    }
    if (in_graph_ && exchange.form == ExchangeForm::kCounted) {
      return "needs the host to count, which it cannot do inside a graph";
    }
    std::vector<int32_t>& dispatches = dispatches_[part_];
    for (const auto& [part, others] : dispatches_) {
      // Only a rail has places for each micro-batch, and then none for the whole.
      const bool apart = part != MicroBatch::kWhole && part_ != MicroBatch::kWhole;
      if (part == part_ || others.empty()) continue;
      const Op& other = program_.ops[others.back()];
      if (!apart || exchange_of(other.body)->hop != op::Hop::kRail) {
        return fmt::format("shares its places with {} of another micro-batch", other.name);
      }
    }
    const Op* open = dispatches.empty() ? nullptr : &program_.ops[dispatches.back()];
    if (std::holds_alternative<op::Dispatch>(body)) {
      const bool on_rail = open != nullptr && exchange_of(open->body)->hop == op::Hop::kRail;
      if (second_hop && !on_rail) return "dispatches within its node what no rail has brought";
      if (!second_hop && open != nullptr)
        return fmt::format("dispatches before {} is combined", open->name);
      dispatches.push_back(index);
      return {};
    }
    if (open == nullptr || in_flight_.contains(dispatches.back()) ||
        *exchange_of(open->body) != exchange) {
      return "follows no finished dispatch of the same form, group and capacity";
    }
    dispatches.pop_back();
    return {};
  }

  const Layout& layout_;
  const Program& program_;
  int32_t tokens_;
  bool in_graph_;
  bool is_fallback_;
  bool moves_experts_;
  bool overlaps_;
  int32_t round_ = 0;
  MicroBatch part_ = MicroBatch::kWhole;  // Of the op at hand.
  std::vector<int> written_;              // By buffer, as from halves_of().
  Extents largest_;
  std::map<int32_t, Access> in_flight_;                    // By the index of the op that began it.
  std::map<MicroBatch, std::vector<int32_t>> dispatches_;  // Those that await their Combines.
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
