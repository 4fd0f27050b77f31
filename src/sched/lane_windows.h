#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/engine.h"
#include "plan/layout.h"
#include "plan/step.h"
#include "sched/checkpoints.h"
#include "sched/job.h"
#include "sched/page_ledger.h"
#include "sched/prefix_cache.h"

namespace lockstep {

// What a request can take from the cache.
struct PrefixHit {
  PrefixCache::Match match;  // Its whole pages.
  int32_t positions = 0;     // With windows, where it continues. Otherwise, the most that it may.
  // Only with windows.
  const Checkpoints::Checkpoint* checkpoint = nullptr;
  int32_t shared = 0;  // The positions of group 0 that agree, which may be many more.
};

// The pages that one lane's requests have in its window groups, and the checkpoints that they
// leave.
//
// A request gives up a page once the steps that read it have been answered. With no step in flight
// it has at most run_pages in a group, and so many are reserved for it on admission. What its steps
// in flight need beyond that comes from the spare pages, or waits. Admission leaves one window
// spare, which is enough for any chunk. So no request is ever retracted for these pages.
class LaneWindows {
 public:
  // `ledger` and `cache` outlive it.
  LaneWindows(const Layout& layout, PageLedger& ledger, PrefixCache& cache, PoolSizes host);

  bool can_admit() const;
  // The last checkpoint on the sequence's cached path; unless `with_tail`, at the end of a page.
  PrefixHit find(PrefixCache::Sequence sequence, bool with_tail);
  // Gives the job the window before Job::planned, which the hit or else a pull fills. Pages that
  // the step copies from are added to `held`, under PageHolder::kStep.
  void admit(Job& job, const PrefixHit& hit, LaneDelta& delta, std::vector<PageId>& held);

  // The job's next chunk, with its pages. It has length 0 if it must wait.
  StepRow next_chunk(Job& job, LaneRows room, LaneDelta& delta);
  // For a row that leaves behind the window before `kept`, and all from there up to `end`.
  bool can_cover(const Job& job, int32_t kept, int32_t end) const;
  void cover(Job& job, int32_t kept, int32_t end, LaneDelta& delta);

  // A row has been answered, and the job will not again read the windows before `computed`. Call
  // it after PrefixCache::publish, and leave() after PrefixCache::hand_over.
  void advance(Job& job, int32_t computed);
  void leave(Job& job);

  void flush() { checkpoints_.flush(); }
  void launch(LaneDelta& delta) { checkpoints_.launch(delta); }
  void add_load_to(LoadStatus& load) const;
  void audit(std::span<Job* const> running, std::vector<PageLedger::Claim>& claims) const;

 private:
  int32_t spare_pages(size_t window) const;
  Range missing_pages(const Job& job, size_t window, int32_t kept, int32_t end) const;
  int32_t unused_reserve(const Job& job, size_t window) const;
  void release_before(Job& job, size_t window, int64_t number);
  std::vector<PageId> pages_before(const Job& job, int32_t position) const;
  void plan_checkpoints(Job& job, const PrefixHit& hit) const;
  void add_checkpoint(Job& job, int32_t position);
  void publish_checkpoints(Job& job);

  std::vector<WindowGroup> groups_;
  bool reuses_prefixes_;
  int32_t page_size_;
  int32_t widest_window_ = 0;
  int32_t longest_replay_ = INT32_MAX;  // The most positions that any run has room for.
  // A prompt's checkpoint lies so far before its end. The last token is computed again for its
  // logits, and a draft layer's rows depend on the next token, which a later turn may change.
  int32_t prompt_margin_;
  PageLedger& ledger_;
  PrefixCache& cache_;
  Checkpoints checkpoints_;
  std::vector<int32_t>
      reserved_;  // For running requests that have not taken them; by window group.
};

}  // namespace lockstep
