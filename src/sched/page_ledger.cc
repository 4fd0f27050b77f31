#include "sched/page_ledger.h"

#include <numeric>

#include "base/error.h"

namespace lockstep {

PageLedger::PageLedger(int32_t pages, bool lists_freed)
    : pages_(pages), free_(pages), lists_freed_(lists_freed) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

PageId PageLedger::allocate(PageHolder hold) {
  LOCKSTEP_CHECK(!free_.empty());
  const int32_t index = free_.back();
  free_.pop_back();
  add_holds(index, hold, 1);
  return {index, ++pages_[index].generation};
}

void PageLedger::hold(PageId page, PageHolder hold) {
  held_page(page);
  add_holds(page.index, hold, 1);
}

void PageLedger::release(PageId page, PageHolder hold) {
  LOCKSTEP_CHECK(held_page(page).count(hold) > 0);
  add_holds(page.index, hold, -1);
  if (!pages_[page.index].free()) return;
  free_.push_back(page.index);
  if (lists_freed_) freed_.push_back(page.index);
}

void PageLedger::audit(std::span<const Claim> claims) const {
  std::vector<Page> claimed(pages_.size());
  for (const Claim& claim : claims) {
    held_page(claim.page);
    ++claimed[claim.page.index].count(claim.hold);
  }
  std::vector<int32_t> times_listed(pages_.size());
  for (const int32_t index : free_) ++times_listed[index];

  int32_t draining = 0;
  for (size_t index = 0; index < pages_.size(); ++index) {
    const Page& page = pages_[index];
    LOCKSTEP_CHECK(page.holds == claimed[index].holds);
    LOCKSTEP_CHECK(times_listed[index] == (page.free() ? 1 : 0));
    draining += page.draining() ? 1 : 0;
  }
  LOCKSTEP_CHECK(draining == draining_);
}

const PageLedger::Page& PageLedger::held_page(PageId id) const {
  LOCKSTEP_CHECK(id.index >= 0 && id.index < total_pages());
  const Page& page = pages_[id.index];
  LOCKSTEP_CHECK(page.generation == id.generation && !page.free());
  return page;
}

void PageLedger::add_holds(int32_t index, PageHolder hold, int32_t change) {
  Page& page = pages_[index];
  draining_ -= page.draining() ? 1 : 0;
  page.count(hold) += change;
  draining_ += page.draining() ? 1 : 0;
}

}  // namespace lockstep
