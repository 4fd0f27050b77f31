#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "plan/layout.h"
#include "plan/step.h"
#include "sched/acceptance.h"

namespace lockstep {

// Chooses how many drafts the rows of each step get: the depth, down to none, that gives the most
// tokens a second. Tokens come from the lanes' forecasts, and seconds from what the ranks have
// reported for decode steps of the same size. It tries a size that it has not lately timed, unless
// that could not win.
class DepthPolicy {
 public:
  explicit DepthPolicy(const Layout& layout);

  int32_t choose(std::span<const Forecast> lanes, bool only_decodes) const;

  // Of every step, in order: its shape when it is planned, and its time when it is answered.
  void on_plan(const StepShape& shape);
  void on_answer(float seconds);

 private:
  using StepSize = std::pair<int32_t, int32_t>;  // Draft rounds, and a lane's tokens, rounded.
  struct Timing {
    std::deque<float> recent;  // Seconds.
    float median = 0;
    float settled = 0;  // The median when it was last set beside the other sizes.
    int64_t step = 0;   // Of the latest.
  };
  struct Option {
    int32_t depth = 0;
    StepSize size;
    float tokens = 0;  // That all lanes can expect to gain.
  };

  int32_t padded(int32_t rows) const;
  std::optional<Option> option_at(int32_t depth, std::span<const Forecast> lanes) const;
  std::optional<float> seconds_of(StepSize size) const;

  Speculation speculation_;
  int32_t max_drafts_;
  std::vector<int32_t> depths_;
  std::vector<int32_t> graph_buckets_;
  std::map<StepSize, Timing> timings_;
  std::deque<std::optional<StepSize>> in_flight_;  // Nothing for a step that is no fair sample.
  int32_t last_rounds_ = 0;
  int64_t steps_ = 0;
};

}  // namespace lockstep
