#include "sched/page_ledger.h"

#include <numeric>

#include "base/error.h"

namespace lockstep {

PageLedger::PageLedger(int32_t pages, bool lists_freed) : lists_freed_(lists_freed) {
  add_pool(pages);
}

void PageLedger::add_pool(int32_t pages) {
  const auto first = static_cast<int32_t>(pages_.size());
  pages_.resize(first + pages);
  pools_.push_back(
      {.end = first + pages, .free = std::vector<int32_t>(pages), .reclaimable = pages});
  std::iota(pools_.back().free.rbegin(), pools_.back().free.rend(), first);
}

PageId PageLedger::allocate(PageHolder hold, int32_t group) {
  std::vector<int32_t>& free = pools_[group].free;
  LOCKSTEP_CHECK(!free.empty());
  const int32_t index = free.back();
  free.pop_back();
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
  pool_of(page.index).free.push_back(page.index);
  if (lists_freed_) freed_.push_back(page.index);
}

void PageLedger::audit(std::span<const Claim> claims) const {
  std::vector<Page> unclaimed = pages_;
  for (const Claim& claim : claims) {
    held_page(claim.page);
    --unclaimed[claim.page.index].count(claim.hold);
  }
  std::vector<int32_t> times_listed(pages_.size());
  int32_t index = 0;
  for (const Pool& pool : pools_) {
    for (const int32_t free : pool.free) ++times_listed[free];
    int32_t draining = 0;
    int32_t reclaimable = 0;
    for (; index < pool.end; ++index) {
      const Page& page = pages_[index];
      LOCKSTEP_CHECK(unclaimed[index].free());
      LOCKSTEP_CHECK(times_listed[index] == (page.free() ? 1 : 0));
      draining += page.draining() ? 1 : 0;
      reclaimable += page.reclaimable() ? 1 : 0;
    }
    LOCKSTEP_CHECK(draining == pool.draining && reclaimable == pool.reclaimable);
  }
}

const PageLedger::Page& PageLedger::held_page(PageId id) const {
  LOCKSTEP_CHECK(id.index >= 0 && id.index < std::ssize(pages_));
  const Page& page = pages_[id.index];
  LOCKSTEP_CHECK(page.generation == id.generation && !page.free());
  return page;
}

PageLedger::Pool& PageLedger::pool_of(int32_t index) {
  Pool* pool = pools_.data();
  while (index >= pool->end) ++pool;
  return *pool;
}

void PageLedger::add_holds(int32_t index, PageHolder hold, int32_t change) {
  Page& page = pages_[index];
  if (hold == PageHolder::kCache) {  // It changes none of the pool's counts.
    page.count(hold) += change;
    return;
  }
  Pool& pool = pool_of(index);
  pool.draining -= page.draining() ? 1 : 0;
  pool.reclaimable -= page.reclaimable() ? 1 : 0;
  page.count(hold) += change;
  pool.draining += page.draining() ? 1 : 0;
  pool.reclaimable += page.reclaimable() ? 1 : 0;
}

}  // namespace lockstep
