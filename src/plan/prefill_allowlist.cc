#include "plan/prefill_allowlist.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace lockstep {

int64_t PrefillAllowlist::add_router(bool trusted) {
  const std::scoped_lock lock(mutex_);
  routers_[next_router_].trusted = trusted;
  return next_router_++;
}

void PrefillAllowlist::set_cells_of(int64_t router, std::vector<std::string> addresses) {
  const std::scoped_lock lock(mutex_);
  routers_.at(router).addresses = std::move(addresses);
}

void PrefillAllowlist::remove_router(int64_t router) {
  const std::scoped_lock lock(mutex_);
  routers_.erase(router);
}

void PrefillAllowlist::check(const std::string& address) const {
  if (std::ranges::count(configured_, address) > 0) return;
  const std::scoped_lock lock(mutex_);
  bool named = false;
  for (const auto& [id, router] : routers_) {
    if (std::ranges::count(router.addresses, address) == 0) continue;
    if (router.trusted || (configured_.empty() && id == routers_.begin()->first)) return;
    named = true;
  }
  fail(ErrorKind::kPeer, "{}: list it in --disaggregation-prefill-addrs, or {}",
       named ? "the router that names it is not known to be the operator's"
             : "no router and no flag has named it",
       named ? "give the routers and the cells one LOCKSTEP_JOIN_TOKEN" : "use lockstep route");
}

std::string PrefillAllowlist::spare_for(const std::string& address) const {
  const size_t place = std::ranges::find(configured_, address) - configured_.begin();
  if (place == configured_.size()) return "";
  const std::string& next = configured_[(place + 1) % configured_.size()];
  return next == address ? "" : next;
}

}  // namespace lockstep
