#include "sched/kv_imports.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/error.h"

namespace lockstep {

KvImports::KvImports(PageLedger& ledger, const Layout& layout, int32_t lane)
    : ledger_(ledger),
      page_size_(layout.limits.page_size),
      ranks_(layout.stages() * layout.lane_width),
      next_lease_id_(int64_t{lane} << kSerialBits) {}

LeaseId KvImports::open(const Job& job) {
  const int32_t first_page = job.confirmed / page_size_;
  const auto pages = job.pages.begin();
  const auto lease = leases_.emplace_hint(
      leases_.end(), LeaseId{next_lease_id_++},
      Lease{.id = job.id,
            .address = job.kv_source,
            .admitted_in = job.last_step,
            .tokens = job.planned - job.confirmed,
            .unpulled = {pages + first_page, pages + ceil_div(job.planned, page_size_)}});
  job.add_window_pages_to(lease->second.unpulled);
  lease->second.unoffered = std::ssize(lease->second.unpulled);
  send_kv_request(lease, OpenLease{{job.tokens.begin(), job.tokens.begin() + job.planned},
                                   job.cache_salt,
                                   first_page,
                                   job.has_draft_layer ? std::optional(job.tokens[job.planned])
                                                       : std::nullopt});
  return lease->first;
}

void KvImports::abandon(LeaseId lease_id) {
  const auto lease = leases_.find(lease_id);
  if (lease == leases_.end()) return;
  release_once_pulled(abandoned_.insert(leases_.extract(lease)).position);
}

void KvImports::release_once_pulled(Leases::iterator abandoned) {
  if (abandoned->second.open_pulls > 0) return;
  send_kv_request(abandoned, ReleaseLease{});
  abandoned_.erase(abandoned);
}

std::optional<KvImports::Outcome> KvImports::on_kv_reply(KvSourceId source, KvReply reply) {
  const auto found = leases_.find(reply.lease_id);
  if (found == leases_.end()) return {};
  Lease& lease = found->second;
  if (auto* revoked = std::get_if<LeaseRevoked>(&reply.body))
    return close(found, std::move(*revoked));
  if (std::holds_alternative<LeaseCommitted>(reply.body)) {
    return lease.filled() ? close(found, {}) : give_up(found, "it was committed too early");
  }
  auto& offer = std::get<PageOffer>(reply.body);
  lease.unoffered -= std::ssize(offer.ticket.pages);
  if (offer.ticket.pages.empty() || lease.unoffered < 0) {
    return give_up(found, "other pages were offered than asked for");
  }
  lease.source = source;
  lease.cached_tokens = offer.cached_tokens;
  lease.offered.push_back(std::move(offer.ticket));
  offered_.push_back(reply.lease_id);
  return {};
}

void KvImports::add_pulls(int64_t last_answered, std::vector<Pull>& pulls) {
  for (const LeaseId lease_id : std::exchange(offered_, {})) {
    const auto found = leases_.find(lease_id);
    if (found == leases_.end() || found->second.offered.empty()) continue;
    Lease& lease = found->second;
    if (lease.admitted_in > last_answered) {
      offered_.push_back(lease_id);
      continue;
    }
    for (PageTicket& from : std::exchange(lease.offered, {})) {
      const auto end = lease.unpulled.begin() + std::ssize(from.pages);
      const Pull& pull = pulls.emplace_back(
          Pull{next_serial_++, lease.source, std::move(from), {lease.unpulled.begin(), end}});
      lease.unpulled.erase(lease.unpulled.begin(), end);
      ++lease.open_pulls;
      for (const PageId page : pull.to) ledger_.hold(page, PageHolder::kTransfer);
      pulls_.emplace(pull.serial, OpenPull{lease_id, pull.to, ranks_});
    }
  }
}

std::optional<KvImports::Outcome> KvImports::on_pull_done(PullDone done) {
  const auto pull = pulls_.find(done.serial);
  if (pull == pulls_.end()) fail(ErrorKind::kPeer, "it answered pull {} out of turn", done.serial);
  const auto lease = leases_.find(pull->second.lease_id);
  const auto abandoned = abandoned_.find(pull->second.lease_id);
  const bool last = --pull->second.answers_due == 0;
  if (last) {
    for (const PageId page : pull->second.pages) ledger_.release(page, PageHolder::kTransfer);
    pulls_.erase(pull);
  }
  if (last && abandoned != abandoned_.end()) {
    --abandoned->second.open_pulls;
    release_once_pulled(abandoned);
  }
  if (lease == leases_.end()) return {};
  if (!done.failure.empty()) return give_up(lease, std::move(done.failure));
  if (last) --lease->second.open_pulls;
  if (lease->second.filled()) send_kv_request(lease, CommitLease{});
  return {};
}

void KvImports::move_kv_requests_to(std::vector<AddressedKvRequest>& kv_requests) {
  std::ranges::move(kv_requests_, std::back_inserter(kv_requests));
  kv_requests_.clear();
}

void KvImports::add_load_to(LoadStatus& load) const {
  load.open_transfers += std::ssize(leases_);
  load.transferred_tokens += transferred_tokens_;
  load.failed_transfers += failures_;
}

void KvImports::add_claims_to(std::vector<PageLedger::Claim>& claims) const {
  for (const auto& [serial, pull] : pulls_) {
    for (const PageId page : pull.pages) claims.push_back({page, PageHolder::kTransfer});
  }
}

void KvImports::send_kv_request(Leases::iterator lease, decltype(KvRequest::body) body) {
  kv_requests_.push_back({lease->second.address, {lease->first, std::move(body)}});
}

KvImports::Outcome KvImports::give_up(Leases::iterator lease, std::string why) {
  send_kv_request(lease, ReleaseLease{why});
  return close(lease, LeaseRevoked{std::move(why)});
}

KvImports::Outcome KvImports::close(Leases::iterator lease, std::optional<LeaseRevoked> failure) {
  if (failure) {
    ++failures_;
  } else {
    transferred_tokens_ += lease->second.tokens;
  }
  Outcome outcome{lease->second.id, std::move(failure), lease->second.cached_tokens};
  leases_.erase(lease);
  return outcome;
}

}  // namespace lockstep
