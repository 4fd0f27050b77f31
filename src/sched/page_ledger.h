#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "plan/step.h"

namespace lockstep {

// What keeps a page from being handed out again.
enum class PageHolder : uint8_t {
  kRequest,   // It is in the page table of a running request.
  kStep,      // A step in flight uses it for a request that has let it go.
  kCache,     // It is in the prefix cache.
  kTransfer,  // Another cell may read it, or a rank may be filling it from another cell.
};

// The sole owner of the holds and the generation of every page of one lane. A page is free when
// nothing holds it. Any use of an id from an earlier generation aborts.
class PageLedger {
 public:
  struct Claim {
    PageId page;
    PageHolder hold = PageHolder::kRequest;
  };

  explicit PageLedger(int32_t pages, bool lists_freed = false);
  // For the next cache group, whose pages follow the others as in PagePools.
  void add_pool(int32_t pages);

  // A free page, in a new generation and with this one hold.
  PageId allocate(PageHolder hold, int32_t group = 0);
  void hold(PageId page, PageHolder hold);
  void release(PageId page, PageHolder hold);
  // With `lists_freed`, the pages that have fallen free since the last call.
  std::vector<int32_t> take_freed() { return std::exchange(freed_, {}); }

  int32_t free_pages(int32_t group = 0) const {
    return static_cast<int32_t>(pools_[group].free.size());
  }
  // Free, or held by nothing but the cache.
  int32_t reclaimable_pages(int32_t group) const { return pools_[group].reclaimable; }
  int32_t total_pages(int32_t group = 0) const {
    return pools_[group].end - (group > 0 ? pools_[group - 1].end : 0);
  }
  // These two are of group 0.
  int32_t used_pages() const { return total_pages() - free_pages(); }
  // Held by steps or transfers but by no request, and so available once those have ended.
  int32_t draining_pages() const { return pools_.front().draining; }

  // Aborts unless `claims` are exactly the holds on record and every other page is free.
  void audit(std::span<const Claim> claims) const;

 private:
  struct Page {
    uint32_t generation = 0;
    std::array<int32_t, 4> holds{};  // By PageHolder.

    int32_t& count(PageHolder hold) { return holds[static_cast<size_t>(hold)]; }
    int32_t count(PageHolder hold) const { return holds[static_cast<size_t>(hold)]; }
    bool free() const { return (holds[0] | holds[1] | holds[2] | holds[3]) == 0; }
    bool draining() const {
      return count(PageHolder::kRequest) == 0 &&
             count(PageHolder::kStep) + count(PageHolder::kTransfer) > 0;
    }
    bool reclaimable() const { return count(PageHolder::kRequest) == 0 && !draining(); }
  };
  struct Pool {
    int32_t end = 0;            // Of its pages' numbers.
    std::vector<int32_t> free;  // A stack, so that a lightly used pool touches little memory.
    int32_t draining = 0;
    int32_t reclaimable = 0;
  };

  const Page& held_page(PageId id) const;
  Pool& pool_of(int32_t index);
  void add_holds(int32_t index, PageHolder hold, int32_t change);

  std::vector<Page> pages_;
  std::vector<Pool> pools_;  // By cache group.
  bool lists_freed_;
  std::vector<int32_t> freed_;
};

}  // namespace lockstep
