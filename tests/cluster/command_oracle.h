#pragma once

#include <deque>

#include "cluster/scenario.h"
#include "cluster/simulated_cell.h"
#include "plan/engine.h"

namespace lockstep::test {

// Makes random rows of commands, as a trainer would give them. It checks that each command ends as
// it should, and that no token comes from a paused cell or from other weights than its version's.
class CommandOracle {
 public:
  CommandOracle(Timeline& time, Census& census) : time_(time), census_(census) {}

  void plan_some() {
    const bool pauses = time_.chance(0.4);
    const bool sleeps = time_.chance(0.3);
    const bool updates = time_.chance(0.7);
    const bool bad = updates && time_.chance(0.3);
    if (pauses) add(CellCommand::Pause{time_.chance(0.5)});
    if (sleeps)
      add(CellCommand::ReleaseMemory{time_.pick({kWeightMemory, kCacheMemory, kAllMemory})});
    const std::string name = std::to_string(++updates_);
    if (updates) add(CellCommand::UpdateWeights{"new", bad ? std::string(kBadDigest) : name, name});
    if (sleeps) planned_.push_back({CellCommand::ResumeMemory{}});
    planned_.push_back({CellCommand::Continue{}});
    // Either ends an epoch of its own accord, before a fault in it would have its verdict.
    takes_faults_ = !bad && !(sleeps && updates);
  }

  bool busy() const { return open_ || !planned_.empty(); }
  bool has_next() const { return !open_ && !planned_.empty(); }
  bool takes_faults() const { return !busy() || takes_faults_; }

  CellCommand next() {
    CellCommand command = std::move(planned_.front());
    planned_.pop_front();
    open_ = true;
    command.on_done = [this, action = command.action,
                       before = status_.restarts](const CommandResult& result) {
      LOCKSTEP_CHECK(std::exchange(open_, false));
      check_result(action, result.error, status_.restarts - before);
    };
    return command;
  }

  void on_status(const CellStatus& status) { status_ = status; }

  void check_tokens(const std::string& digest) const {
    require(!paused_ && !status_.sleeping, "a token came from a cell that is paused or asleep");
    require(digest == digest_ && status_.weight_version == version_,
            "a token of the weights '{}' came as version {}, where {} was due", digest,
            status_.weight_version, version_);
  }

 private:
  void add(CellCommand::Action action) {
    planned_.push_back({std::move(action), time_.pick({OpenRequests::kAbort, OpenRequests::kFinish,
                                                       OpenRequests::kKeep, OpenRequests::kKeep})});
  }

  void check_result(const CellCommand::Action& action, const std::string& error, int64_t restarts) {
    if (status_.state == CellState::kFailed) return;
    const auto* update = std::get_if<CellCommand::UpdateWeights>(&action);
    const bool bad = update != nullptr && update->digest == kBadDigest;
    require(error.empty() ? !bad : bad || restarts >= 3, "a command ended with '{}'", error);
    if (!error.empty()) {
      ++census_["commands that were undone"];
      if (std::holds_alternative<CellCommand::ResumeMemory>(action)) planned_.push_front({action});
      return;
    }
    ++census_[restarts > 0 ? "commands carried out through a fault" : "commands carried out"];
    if (update != nullptr) version_ = digest_ = update->digest;
    if (std::holds_alternative<CellCommand::Pause>(action)) paused_ = true;
    if (std::holds_alternative<CellCommand::Continue>(action)) paused_ = false;
  }

  Timeline& time_;
  Census& census_;
  std::deque<CellCommand> planned_;
  CellStatus status_;
  std::string digest_;
  std::string version_ = kDefaultWeightVersion;
  int updates_ = 0;
  bool open_ = false;
  bool paused_ = false;
  bool takes_faults_ = true;
};

}  // namespace lockstep::test
