#include "control/injection.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <numeric>
#include <thread>

#include "base/error.h"
#include "base/list.h"
#include "control/rehearsed_ops.h"

namespace lockstep {
namespace {

using Kind = Injection::Kind;

constexpr std::array<std::string_view, 8> kKindNames = {"crash",  "freeze", "hang",   "drop",
                                                        "device", "skip",   "resize", "slow"};

[[noreturn]] void refuse(const Injection& injection, std::string_view why) {
  fail_input("--inject-fault {}: {}", injection.text, why);
}

template <class Number>
Number number(const Injection& injection, std::string_view text, Number least) {
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || !(value >= least && value <= 1'000'000'000)) {
    refuse(injection, fmt::format("'{}' is no number from {} to 1000000000", text, least));
  }
  return value;
}

Phase phase_named(const Injection& injection, std::string_view name) {
  std::vector<std::string> names;
  for (auto phase = static_cast<int>(Phase::kVerify); phase <= static_cast<int>(Phase::kReady);
       ++phase) {
    names.emplace_back(name_of(static_cast<Phase>(phase)));
    if (names.back() == name) return static_cast<Phase>(phase);
  }
  refuse(injection, "the phase is one of " + join(names, ", "));
}

void set(Injection& injection, std::string_view key, std::string_view value) {
  if (key == "rank") {
    injection.rank = {value == "leader" ? -1 : number<int32_t>(injection, value, 0)};
  } else if (key == "phase") {
    injection.phase = phase_named(injection, value);
  } else if (key == "step") {
    injection.step = number<int64_t>(injection, value, 1);
  } else if (key == "op") {
    injection.op = value;
  } else if (key == "peer") {
    injection.peer = {number<int32_t>(injection, value, 0)};
  } else if (key == "token") {
    injection.token = number<Token>(injection, value, 0);
  } else if (key == "epoch") {
    injection.epoch =
        value == "all" ? Injection::kEveryEpoch : number<uint32_t>(injection, value, 1);
  } else if (key == "seconds") {
    injection.seconds = number<double>(injection, value, 0.001);
  } else {
    refuse(injection, "the keys are rank, step, op, phase, peer, token, epoch and seconds");
  }
}

void check_form(const Injection& fault) {
  const auto require = [&](bool holds, std::string_view why) {
    if (!holds) refuse(fault, why);
  };
  const bool serving = fault.phase == Phase::kReady;
  const bool rehearsing = fault.phase == Phase::kRehearse;
  const bool of_process = fault.kind <= Kind::kHang;
  require(fault.rank.valid() || (fault.kind == Kind::kHang && serving && fault.op.empty()),
          "the leader can only hang, at a step");
  require(fault.op.empty() || serving || rehearsing, "only steps and the rehearsal have ops");
  require(!fault.strikes_transfer() || (serving && of_process && fault.token == kNoToken),
          "a transfer can crash, freeze or hang, and takes no phase or token");
  require(!rehearsing || fault.step <= kRehearsalRounds, "the rehearsal has the steps 1 to 3");
  require(!fault.peer.valid() || fault.kind == Kind::kDrop, "only drop takes a peer");
  require(fault.token == kNoToken || (serving && of_process && fault.rank.valid()),
          "only a rank's crash, freeze or hang in a step takes a token");
  require(fault.seconds == 0 || fault.kind == Kind::kHang || fault.kind == Kind::kSlow,
          "only hang and slow take seconds");
  require(fault.kind != Kind::kSlow || (fault.seconds > 0 && fault.phase == Phase::kLoad),
          "slow is for the phase load, and needs seconds");
  require(fault.kind != Kind::kDevice || serving, "a device can only fault in a step");
  require(!fault.alters_collectives() || rehearsing || (serving && fault.kind == Kind::kDrop),
          "drop is for steps and the rehearsal, and skip and resize for the rehearsal");
}

// Where the rank communicates in a rehearsal or with a drop, and otherwise anywhere.
std::vector<int32_t> candidates(const Injection& injection, const Program& program) {
  if (injection.phase == Phase::kRehearse) return rehearsed_ops(program);
  std::vector<int32_t> ops(program.ops.size());
  std::iota(ops.begin(), ops.end(), 0);
  std::erase_if(ops, [&](int32_t op) {
    return injection.kind == Kind::kDrop && !group_of(program.ops[op].body).valid();
  });
  return ops;
}

std::string names_of(const std::vector<int32_t>& ops, const Program& program) {
  constexpr size_t kMostNames = 24;
  std::vector<std::string> names;
  for (const int32_t op : ops) {
    const std::string& name = program.ops[op].name;
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  if (names.size() > kMostNames) {
    names.resize(kMostNames);
    names.emplace_back("and so on");
  }
  return names.empty() ? "none" : join(names, ", ");
}

}  // namespace

Injection parse_injection(std::string_view text) {
  Injection injection{.text = std::string(text)};
  const auto next_word = [&] {
    const std::string_view word = text.substr(0, text.find(','));
    text.remove_prefix(std::min(word.size() + 1, text.size()));
    return word;
  };
  const auto* const name = std::ranges::find(kKindNames, next_word());
  if (name == kKindNames.end()) {
    refuse(injection, "begin with one of " + join({kKindNames.begin(), kKindNames.end()}, ", "));
  }
  injection.kind = static_cast<Kind>(name - kKindNames.begin());
  if (injection.kind == Kind::kSlow) injection.phase = Phase::kLoad;
  if (injection.kind == Kind::kSkip || injection.kind == Kind::kResize) {
    injection.phase = Phase::kRehearse;
    injection.step = kRehearsalRounds;
  }
  while (!text.empty()) {
    const std::string_view word = next_word();
    const size_t equals = word.find('=');
    if (equals == std::string_view::npos) refuse(injection, "write KIND,key=value,key=value");
    set(injection, word.substr(0, equals), word.substr(equals + 1));
  }
  check_form(injection);
  return injection;
}

std::vector<int32_t> targets_of(const Injection& injection, const Program& program) {
  const std::vector<int32_t> ops = candidates(injection, program);
  std::vector<int32_t> targets;
  for (int32_t pass = 0; pass < program.passes(); ++pass) {
    const auto found = std::ranges::find_if(ops, [&](int32_t op) {
      return program.pass(pass).contains(op) &&
             (injection.op.empty() || program.ops[op].name == injection.op);
    });
    targets.push_back(found != ops.end() ? *found : kNoOp);
  }
  return targets;
}

void check_injection(const Injection& injection, const Layout& layout,
                     std::span<const Program> programs) {
  if (!injection.rank.valid()) return;
  if (injection.rank.value >= layout.world_size()) {
    refuse(injection, fmt::format("the ranks run from 0 to {}", layout.world_size() - 1));
  }
  if (injection.strikes_transfer()) {
    if (layout.role == CellRole::kWhole) refuse(injection, "it needs --disaggregation-mode");
    return;
  }
  if (injection.phase != Phase::kReady && injection.phase != Phase::kRehearse) return;
  const Program& program = programs[injection.rank.value];
  const int32_t target = std::ranges::max(targets_of(injection, program));
  if (target == kNoOp) {
    refuse(injection,
           fmt::format("the ops of rank {} that it can strike are: {}", injection.rank.value,
                       names_of(candidates(injection, program), program)));
  }
  if (injection.kind != Kind::kDrop) return;
  if (injection.phase == Phase::kReady && !layout.graph_buckets.empty()) {
    refuse(injection, "a CUDA graph cannot drop a message: turn graphs off");
  }
  const Group& group = layout.groups[group_of(program.ops[target].body).value];
  const RankId peer = injection.peer;
  if (peer.valid() && (peer == injection.rank || group.index_of(peer) < 0)) {
    refuse(injection,
           fmt::format("choose as its peer another rank of the group for {}", group.purpose));
  }
}

void hang_for(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds > 0 ? seconds : 1e9));
}

}  // namespace lockstep
