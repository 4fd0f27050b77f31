#include "sched/lane_windows.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace lockstep {
namespace {

// A long prompt leaves a checkpoint at a chunk's end once that lies so many windows, and this part
// of its position, after the last. A million tokens then leave about thirty.
constexpr int32_t kWindowsBetweenCheckpoints = 32;
constexpr int32_t kCheckpointSpacingDivisor = 8;

int32_t group_number(size_t window) {
  return static_cast<int32_t>(window) + 1;
}

}  // namespace

LaneWindows::LaneWindows(const Layout& layout, PageLedger& ledger, PrefixCache& cache,
                         PoolSizes host)
    : groups_(layout.limits.windows),
      reuses_prefixes_(layout.cache.reuse_prefixes),
      page_size_(layout.limits.page_size),
      prompt_margin_(layout.speculation.has_draft_layer() ? 2 : 1),
      ledger_(ledger),
      cache_(cache),
      checkpoints_(ledger, layout.limits, host),
      reserved_(groups_.size()) {
  for (const WindowGroup& group : groups_) {
    widest_window_ = std::max(widest_window_, group.window);
    longest_replay_ = std::min(longest_replay_, (group.run_pages - 1) * group.page_size + 1);
  }
  LOCKSTEP_CHECK(can_admit());
}

bool LaneWindows::can_admit() const {
  for (size_t i = 0; i < groups_.size(); ++i) {
    if (spare_pages(i) < PoolSizes::kLeastWindows * groups_[i].run_pages) return false;
  }
  return true;
}

PrefixHit LaneWindows::find(PrefixCache::Sequence sequence, bool with_tail) {
  PrefixCache::Match match = cache_.match(sequence);
  const int32_t shared = match.path.pages * page_size_ + cache_.tail_length(match.path, sequence);
  for (;; match = PrefixCache::without_last_page(match)) {
    const int32_t most = match.path.pages * page_size_ + (with_tail ? page_size_ - 1 : 0);
    const Checkpoints::Checkpoint* found =
        checkpoints_.find(cache_.name_of(match.path, sequence.first(std::min(most, shared))));
    if (found != nullptr) return {match, found->position, found, shared};
    if (match.path.pages == 0) return {.shared = shared};
  }
}

void LaneWindows::admit(Job& job, const PrefixHit& hit, LaneDelta& delta,
                        std::vector<PageId>& held) {
  job.windows = std::make_unique<Job::Windows>(Job::Windows{.pages = WindowPages(groups_.size()),
                                                            .first = job.planned,
                                                            .computed = job.planned,
                                                            .last_checkpoint = job.planned});
  for (size_t i = 0; i < groups_.size(); ++i) reserved_[i] += groups_[i].run_pages;
  if (reuses_prefixes_) plan_checkpoints(job, hit);
  if (hit.checkpoint == nullptr) return cover(job, job.planned, job.planned, delta);

  // Making room for the copy may evict the checkpoint itself.
  checkpoints_.touch(*hit.checkpoint);
  const Checkpoints::Checkpoint source = *hit.checkpoint;
  LOCKSTEP_CHECK(source.position == job.planned);
  for (const PageId page : source.pages) ledger_.hold(page, PageHolder::kStep);
  held.insert(held.end(), source.pages.begin(), source.pages.end());
  cover(job, job.planned, job.planned, delta);
  const std::vector<PageId> own = pages_before(job, job.planned);
  for (size_t i = 0; i < source.pages.size(); ++i)
    delta.clones.push_back({source.pages[i], own[i]});
  for (size_t i = 0; i < source.host_pages.size(); ++i) {
    delta.loads.push_back({own[i], source.host_pages[i]});
  }
}

void LaneWindows::plan_checkpoints(Job& job, const PrefixHit& hit) const {
  std::vector<int32_t>& marks = job.windows->marks;
  // One that has come from the host tier returns to the device.
  if (hit.checkpoint != nullptr && hit.checkpoint->pages.empty()) marks.push_back(job.planned);
  // Where this request turns away from a cached path, the next one is likely to as well.
  if (hit.shared - job.planned >= widest_window_) marks.push_back(hit.shared);
  const int32_t prompt_end = job.prompt_length - prompt_margin_;
  if (prompt_end > job.planned && std::ranges::count(marks, prompt_end) == 0) {
    marks.insert(std::ranges::lower_bound(marks, prompt_end), prompt_end);
  }
}

StepRow LaneWindows::next_chunk(Job& job, LaneRows room, LaneDelta& delta) {
  // In deterministic mode each token of the output decodes, and so reads the others from pages.
  const bool replays = job.planned >= job.private_from;
  if (replays) room.tokens = std::min(room.tokens, longest_replay_);
  StepRow row = job.next_chunk(room);

  // A chunk leaves behind only the window at its end, which may begin a little early.
  std::vector<int32_t>& marks = job.windows->marks;
  const auto mark = std::ranges::upper_bound(marks, row.position);
  if (mark != marks.end() && *mark + prompt_margin_ < row.end()) {
    row = job.next_chunk({*mark - row.position, room.samples});
  }
  const bool marked = mark != marks.end() && *mark <= row.end();
  const int32_t kept = replays ? row.position : marked ? *mark : row.end();
  if (row.length == 0 || !can_cover(job, kept, row.end())) return {};
  cover(job, kept, row.end(), delta);

  const int32_t spacing =
      std::max(kWindowsBetweenCheckpoints * widest_window_, row.end() / kCheckpointSpacingDivisor);
  const bool due = row.end() - job.windows->last_checkpoint >= spacing;
  if (!marked && due && reuses_prefixes_ && !replays && !row.sample) marks.insert(mark, row.end());
  if (marked || due) job.windows->last_checkpoint = row.end();
  return row;
}

bool LaneWindows::can_cover(const Job& job, int32_t kept, int32_t end) const {
  for (size_t i = 0; i < groups_.size(); ++i) {
    const int64_t missing = missing_pages(job, i, kept, end).size();
    if (missing == 0) continue;
    // The spare pages fall below zero while a step copies from pages that their job has given up.
    const int32_t own_and_spare = unused_reserve(job, i) + std::max(0, spare_pages(i));
    if (missing > std::min(own_and_spare, ledger_.reclaimable_pages(group_number(i)))) return false;
  }
  return true;
}

void LaneWindows::cover(Job& job, int32_t kept, int32_t end, LaneDelta& delta) {
  for (size_t i = 0; i < groups_.size(); ++i) {
    const Range missing = missing_pages(job, i, kept, end);
    for (auto number = static_cast<int32_t>(missing.begin); number < missing.end; ++number) {
      if (unused_reserve(job, i) > 0) --reserved_[i];
      const NumberedPage page{number, checkpoints_.allocate(group_number(i))};
      job.windows->pages[i].push_back(page);
      delta.window_appends.push_back({job.slot, page});
    }
  }
}

void LaneWindows::advance(Job& job, int32_t computed) {
  Job::Windows& windows = *job.windows;
  windows.computed = computed;
  while (!windows.marks.empty() && windows.marks.front() <= computed) {
    add_checkpoint(job, windows.marks.front());
    windows.marks.erase(windows.marks.begin());
  }
  if (windows.tried < std::ssize(windows.unpublished)) publish_checkpoints(job);
  for (size_t i = 0; i < groups_.size(); ++i) {
    release_before(job, i, groups_[i].pages_before(computed).begin);
  }
}

void LaneWindows::leave(Job& job) {
  Job::Windows& windows = *job.windows;
  if (job.confirmed == windows.computed && job.confirmed > windows.first &&
      job.confirmed <= job.private_from) {
    add_checkpoint(job, job.confirmed);
  }
  windows.tried = 0;
  publish_checkpoints(job);
  for (const Job::Windows::Unpublished& left : windows.unpublished) checkpoints_.discard(left.id);
  for (size_t i = 0; i < groups_.size(); ++i) {
    release_before(job, i, INT32_MAX);
    reserved_[i] -= groups_[i].run_pages;
  }
  job.windows.reset();
}

void LaneWindows::add_load_to(LoadStatus& load) const {
  for (size_t i = 0; i < groups_.size(); ++i) {
    const int64_t page_size = groups_[i].page_size;
    const int32_t total = ledger_.total_pages(group_number(i));
    const int32_t spare = spare_pages(i);
    // Reserves are met from free pages before any checkpoint is evicted.
    const int32_t free = std::max(0, ledger_.free_pages(group_number(i)) - reserved_[i]);
    load.window_tokens += total * page_size;
    load.window_used_tokens += (total - spare) * page_size;
    load.window_idle_tokens += (spare - free) * page_size;
  }
}

void LaneWindows::audit(std::span<Job* const> running,
                        std::vector<PageLedger::Claim>& claims) const {
  checkpoints_.audit(claims);
  for (size_t i = 0; i < groups_.size(); ++i) {
    int32_t reserved = 0;
    for (const Job* job : running) {
      reserved += unused_reserve(*job, i);
      for (const NumberedPage& held : job->windows->pages[i]) {
        LOCKSTEP_CHECK(held.number >= groups_[i].pages_before(job->windows->computed).begin);
        claims.push_back({held.page, PageHolder::kRequest});
      }
    }
    LOCKSTEP_CHECK(reserved == reserved_[i]);
  }
}

int32_t LaneWindows::spare_pages(size_t window) const {
  return ledger_.reclaimable_pages(group_number(window)) - reserved_[window];
}

Range LaneWindows::missing_pages(const Job& job, size_t window, int32_t kept, int32_t end) const {
  const std::vector<NumberedPage>& held = job.windows->pages[window];
  const int64_t first = std::max<int64_t>(groups_[window].pages_before(kept).begin,
                                          held.empty() ? 0 : held.back().number + 1);
  return {first, std::max(first, groups_[window].pages_before(end).end)};
}

int32_t LaneWindows::unused_reserve(const Job& job, size_t window) const {
  const auto held = static_cast<int32_t>(job.windows->pages[window].size());
  return std::max(0, groups_[window].run_pages - held);
}

void LaneWindows::release_before(Job& job, size_t window, int64_t number) {
  std::vector<NumberedPage>& held = job.windows->pages[window];
  while (!held.empty() && held.front().number < number) {
    ledger_.release(held.front().page, PageHolder::kRequest);
    held.erase(held.begin());
    if (unused_reserve(job, window) > 0) ++reserved_[window];
  }
}

std::vector<PageId> LaneWindows::pages_before(const Job& job, int32_t position) const {
  std::vector<PageId> pages;
  for (size_t i = 0; i < groups_.size(); ++i) {
    for (const NumberedPage& held :
         select(job.windows->pages[i], groups_[i].pages_before(position))) {
      pages.push_back(held.page);
    }
  }
  return pages;
}

void LaneWindows::add_checkpoint(Job& job, int32_t position) {
  job.windows->unpublished.push_back(
      {checkpoints_.add(position, pages_before(job, position)), position});
}

// One whose pages of group 0 are not in the cache yet is tried once more, when the job leaves.
void LaneWindows::publish_checkpoints(Job& job) {
  Job::Windows& windows = *job.windows;
  while (windows.tried < std::ssize(windows.unpublished)) {
    const auto [id, position] = windows.unpublished[windows.tried];
    if (position > job.confirmed) return;
    const PrefixCache::Sequence sequence = job.first_positions(position);
    if (const auto path = cache_.path_of(sequence, job.pin)) {
      checkpoints_.publish(id, cache_.name_of(*path, sequence));
      windows.unpublished.erase(windows.unpublished.begin() + windows.tried);
    } else {
      ++windows.tried;
    }
  }
}

}  // namespace lockstep
