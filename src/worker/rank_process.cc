#include "worker/rank_process.h"

#include <sys/prctl.h>
#include <unistd.h>

#include "base/channel.h"
#include "base/overloaded.h"
#include "base/shared_memory.h"
#include "worker/rank.h"

namespace lockstep {
namespace {

// With a step on the device and room for another, the rank must watch both device and socket.
constexpr std::chrono::microseconds kBusyPoll{50};
constexpr Milliseconds kIdlePoll{1000};

class RankLoop {
 public:
  RankLoop() : progress_(UniqueFd(kRankProgressFd)), supervisor_(UniqueFd(kRankSocketFd)) {}

  void run() {
    while (!supervisor_.closed()) {
      const bool busy = rank_ && rank_->busy();
      if (busy && (collect(rank_->full() ? kIdlePoll : Milliseconds(0)) || rank_->full())) continue;
      if (const auto message = supervisor_.receive()) {
        obey(wire::decode<RankCommand>(*message));
      } else if (!supervisor_.closed()) {
        pollfd interest = supervisor_.interest();
        wait_for({&interest, 1}, busy ? kBusyPoll : kIdlePoll);
      }
    }
  }

  void report(const RankReport& report) {
    supervisor_.send(wire::encode(report));
    supervisor_.flush(Milliseconds(5000));
  }

 private:
  bool collect(Milliseconds wait) {
    std::optional<StepDone> done = rank_->collect(wait);
    if (done && rank_->samples()) report(std::move(*done));
    return done.has_value();
  }

  void obey(RankCommand command) {
    std::visit(Overloaded{[&](RankSetup& setup) { set_up(std::move(setup)); },
                          [&](const BeginPhase& begin) { report(rank_.value().run_phase(begin)); },
                          [&](const RunStep& step) { rank_.value().launch(step); }},
               command);
  }

  void set_up(RankSetup setup) {
    const std::string label = fmt::format("rank {}", setup.rank.value);
    log::configure(setup.node.log_level, label);
    prctl(PR_SET_NAME, fmt::format("lockstep:{}", setup.rank.value).c_str());
    rank_.emplace(std::move(setup), *static_cast<Progress*>(progress_.data()));
    report(PhaseDone{.phase = Phase::kVerify});
  }

  SharedMemory progress_;
  Channel supervisor_;
  std::optional<Rank> rank_;
};

}  // namespace

int run_rank_process() {
  RankLoop loop;
  try {
    loop.run();
    return 0;
  } catch (const Error& error) {
    loop.report(Fault{error.kind(), error.what()});
  } catch (const std::bad_alloc&) {
    loop.report(Fault{ErrorKind::kSystem, "out of host memory"});
  } catch (const std::exception& error) {
    loop.report(Fault{ErrorKind::kSystem, error.what()});
  }
  // After a fault, tearing down a device or a communicator can block for ever.
  _exit(1);
}

}  // namespace lockstep
