#include "sched/kv_exports.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/range.h"

namespace lockstep {

Request KvExports::request_for(Ask ask) {
  return {.prompt = std::move(ask.tokens),
          .max_tokens = 1,
          .sampling = {.temperature = 0},
          .cache_salt = std::move(ask.cache_salt)};
}

void KvExports::open(Ticket ticket, const Ask& ask) {
  const auto tokens = static_cast<int32_t>(ask.tokens.size());
  const int32_t first_page = std::clamp(ask.first_page, 0, tokens / page_size_);
  exports_.emplace(ticket,
                   Export{.tokens = tokens - first_page * page_size_, .next_page = first_page});
}

void KvExports::offer(const Job& job, int32_t positions) {
  const Ticket ticket = ticket_of(job.id);
  Export& loan = exports_.at(ticket);
  loan.computed = positions == job.prompt_length;
  const int64_t end = loan.computed ? ceil_div(positions, page_size_) : positions / page_size_;
  PageTicket offered{.lane = lane_};
  for (; loan.next_page < end; ++loan.next_page) {
    const PageId page = job.pages[loan.next_page];
    offered.pages.push_back({page.index, page.generation});
    offered.last_page_tokens = std::min(page_size_, positions - loan.next_page * page_size_);
  }
  if (!offered.pages.empty()) answer(ticket).body = Offer{std::move(offered), job.cached_tokens};
}

bool KvExports::take_over(const Job& job) {
  const auto found = exports_.find(ticket_of(job.id));
  if (found == exports_.end() || !found->second.computed) return false;
  for (const PageId page : job.pages) ledger_.hold(page, Hold::kTransfer);
  found->second.held = job.pages;
  found->second.pin = job.pin;
  return true;
}

void KvExports::on_end(RequestId id, const std::string& reason) {
  const auto found = exports_.find(ticket_of(id));
  if (found == exports_.end() || found->second.computed) return;
  answer(found->first).body = Revoked{reason};
  release(found->first, true);
}

void KvExports::commit(Ticket ticket) {
  const Export& loan = exports_.at(ticket);
  if (loan.computed) {
    transferred_tokens_ += loan.tokens;
    answer(ticket).body = Committed{};
  } else {
    answer(ticket).body = Revoked{"it was committed too early"};
  }
  release(ticket, !loan.computed);
}

void KvExports::release(Ticket ticket, bool failed) {
  const Export& loan = exports_.at(ticket);
  for (const PageId page : loan.held) ledger_.release(page, Hold::kTransfer);
  cache_.unpin(loan.pin);
  failures_ += failed ? 1 : 0;
  exports_.erase(ticket);
}

Answer& KvExports::answer(Ticket ticket) {
  answers_.emplace_back().ticket = ticket;
  return answers_.back();
}

void KvExports::move_answers_to(std::vector<Answer>& answers) {
  std::ranges::move(answers_, std::back_inserter(answers));
  answers_.clear();
}

void KvExports::add_load_to(LoadStatus& load) const {
  load.open_transfers += std::ssize(exports_);
  load.transferred_tokens += transferred_tokens_;
  load.failed_transfers += failures_;
}

void KvExports::add_claims_to(std::vector<PageLedger::Claim>& claims,
                              std::vector<PrefixCache::Pin>& pins) const {
  for (const auto& [ticket, loan] : exports_) {
    for (const PageId page : loan.held) claims.push_back({page, Hold::kTransfer});
    pins.push_back(loan.pin);
  }
}

}  // namespace lockstep
