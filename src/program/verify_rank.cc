#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "program/access.h"
#include "program/exchange.h"
#include "program/verifier.h"

namespace lockstep {
namespace {

using Problem = std::optional<std::string>;

bool contains(const std::vector<BufferId>& buffers, BufferId buffer) {
  return std::find(buffers.begin(), buffers.end(), buffer) != buffers.end();
}

class RankChecker {
 public:
  RankChecker(const Layout& layout, const Program& program)
      : layout_(layout),
        program_(program),
        written_(program.buffers.size()),
        largest_(largest_extents(layout, 0)) {}

  Problem check_op(int32_t index) {
    const op::Any& body = program_.ops[index].body;
    if (const auto* finish = std::get_if<op::Finish>(&body)) {
      if (in_flight_.erase(finish->start) == 0) return "finishes nothing that has been started";
      return {};
    }
    const auto* start = std::get_if<op::Start>(&body);
    if (const auto* pack = std::get_if<op::Pack>(&body)) {
      largest_ = largest_extents(layout_, program_[pack->experts].cols);
    }
    const Access access = access_of(layout_, program_, body);
    for (const BufferId buffer : access.reads) {
      if (Problem problem = check_use(buffer, false)) return problem;
    }
    for (const BufferId buffer : access.writes) {
      if (Problem problem = check_use(buffer, true)) return problem;
      written_[buffer.value] = true;
    }
    if (start != nullptr) in_flight_[index] = access;
    return {};
  }

  std::optional<int32_t> unfinished() const {
    if (in_flight_.empty()) return {};
    return in_flight_.begin()->first;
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

  const Layout& layout_;
  const Program& program_;
  std::vector<bool> written_;
  Extents largest_;
  std::map<int32_t, Access> in_flight_;  // By the index of the Start.
};

}  // namespace

std::optional<Violation> verify_rank(const Layout& layout, const Program& program) {
  const auto violation = [&](int32_t op, const std::string& problem) {
    return Violation{
        {program.rank},
        fmt::format("rank {} at {} {}", program.rank.value, program.ops[op].name, problem)};
  };
  RankChecker checker(layout, program);
  for (int32_t op = 0; op < std::ssize(program.ops); ++op) {
    if (const Problem problem = checker.check_op(op)) return violation(op, *problem);
  }
  if (const auto op = checker.unfinished()) return violation(*op, "is never finished");
  return {};
}

}  // namespace lockstep
