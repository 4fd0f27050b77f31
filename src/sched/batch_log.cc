#include "sched/batch_log.h"

#include <fmt/core.h>

#include <algorithm>

namespace lockstep {

std::vector<std::string> BatchLog::lines_for(const StepPlan& plan, const Scheduler& scheduler,
                                             double seconds) {
  std::vector<std::string> lines;
  for (int lane = 0; lane < std::ssize(plan.lanes); ++lane) {
    const LaneDelta& delta = plan.lanes[lane];
    const LoadStatus load = scheduler.load_of(lane);
    const double usage =
        static_cast<double>(load.used_tokens) / static_cast<double>(load.cache_tokens);
    const auto add = [&](const std::string& line) {
      lines.push_back(lanes_.size() > 1 ? fmt::format("[DP{}] {}", lane, line) : line);
    };

    // The rows of the requests just admitted are the last ones, but not each has one yet.
    int64_t older = std::ssize(delta.rows);
    for (size_t i = delta.admissions.size(); i-- > 0 && older > 0;) {
      if (delta.rows[older - 1].slot == delta.admissions[i].slot) --older;
    }
    int64_t decodes = 0;
    int64_t prompt_tokens = 0;
    for (int64_t i = 0; i < std::ssize(delta.rows); ++i) {
      const StepRow& row = delta.rows[i];
      (i < older && row.length == 1 && row.sample ? decodes : prompt_tokens) += row.length;
    }
    if (prompt_tokens > 0) {
      int64_t cached = 0;
      for (const Admission& admission : delta.admissions) cached += admission.cached;
      add(fmt::format(
          "Prefill batch, #new-seq: {}, #new-token: {}, #cached-token: {}, token usage: {:.2f}, "
          "#running-req: {}, #queue-req: {}",
          std::ssize(delta.rows) - decodes, prompt_tokens, cached, usage,
          load.running - std::ssize(delta.admissions), load.waiting));
    }

    Tally& tally = lanes_[lane];
    // Time in which the lane had nothing to decode does not count against it.
    if (load.running == std::ssize(delta.admissions)) tally = begin_tally(load, seconds);
    if (decodes == 0) continue;
    tally.tokens += decodes;
    if (++tally.steps < interval_) continue;
    const int64_t verified = load.verifications - tally.verifications;
    const int64_t accepted = load.accepted_drafts - tally.accepted_drafts;
    const std::string acceptance =
        verified == 0 ? ""
                      : fmt::format("accept len: {:.2f}, ", 1 + static_cast<double>(accepted) /
                                                                    static_cast<double>(verified));
    add(fmt::format(
        "Decode batch, #running-req: {}, #token: {}, token usage: {:.2f}, {}cuda graph: {}, gen "
        "throughput (token/s): {:.2f}, #queue-req: {}",
        load.running, load.used_tokens, usage, acceptance,
        plan.shape.graph_bucket > 0 ? "True" : "False",
        static_cast<double>(tally.tokens + accepted) / std::max(seconds - tally.since, 1e-6),
        load.waiting));
    tally = begin_tally(load, seconds);
  }
  return lines;
}

}  // namespace lockstep
