#include "sched/loans.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/range.h"

namespace lockstep {

Request Loans::request_for(Ask ask) {
  return {.prompt = std::move(ask.tokens),
          .max_tokens = 1,
          .sampling = {.temperature = 0},
          .cache_salt = std::move(ask.cache_salt)};
}

void Loans::open(Ticket ticket, const Ask& ask) {
  const auto tokens = static_cast<int32_t>(ask.tokens.size());
  const int32_t first_page = std::clamp(ask.first_page, 0, tokens / page_size_);
  loans_.emplace(ticket, Loan{.tokens = tokens - first_page * page_size_, .next_page = first_page});
}

void Loans::offer(const Job& job, int32_t positions) {
  const Ticket ticket = ticket_of(job.id);
  Loan& loan = loans_.at(ticket);
  loan.computed = positions == job.prompt_length;
  const int64_t end = loan.computed ? ceil_div(positions, page_size_) : positions / page_size_;
  Offer offer{.lane = lane_, .cached_tokens = job.cached_tokens};
  for (; loan.next_page < end; ++loan.next_page) {
    offer.pages.push_back(job.pages[loan.next_page].index);
  }
  if (!offer.pages.empty()) answer(ticket).body = std::move(offer);
}

bool Loans::take_over(const Job& job) {
  const auto found = loans_.find(ticket_of(job.id));
  if (found == loans_.end() || !found->second.computed) return false;
  for (const PageId page : job.pages) ledger_.hold(page, Hold::kTransfer);
  found->second.held = job.pages;
  found->second.pin = job.pin;
  return true;
}

void Loans::on_end(RequestId id, const std::string& reason) {
  const auto found = loans_.find(ticket_of(id));
  if (found == loans_.end() || found->second.computed) return;
  answer(found->first).body = Revoked{reason};
  release(found->first, true);
}

void Loans::commit(Ticket ticket) {
  const Loan& loan = loans_.at(ticket);
  if (loan.computed) {
    transferred_tokens_ += loan.tokens;
    answer(ticket).body = Committed{};
  } else {
    answer(ticket).body = Revoked{"it was committed too early"};
  }
  release(ticket, !loan.computed);
}

void Loans::release(Ticket ticket, bool failed) {
  const Loan& loan = loans_.at(ticket);
  for (const PageId page : loan.held) ledger_.release(page, Hold::kTransfer);
  cache_.unpin(loan.pin);
  failures_ += failed ? 1 : 0;
  loans_.erase(ticket);
}

Answer& Loans::answer(Ticket ticket) {
  answers_.emplace_back().ticket = ticket;
  return answers_.back();
}

void Loans::move_answers_to(std::vector<Answer>& answers) {
  std::ranges::move(answers_, std::back_inserter(answers));
  answers_.clear();
}

void Loans::add_load_to(LoadStatus& load) const {
  load.open_transfers += std::ssize(loans_);
  load.transferred_tokens += transferred_tokens_;
  load.failed_transfers += failures_;
}

void Loans::add_claims_to(std::vector<PageLedger::Claim>& claims,
                          std::vector<PrefixCache::Pin>& pins) const {
  for (const auto& [ticket, loan] : loans_) {
    for (const PageId page : loan.held) claims.push_back({page, Hold::kTransfer});
    pins.push_back(loan.pin);
  }
}

}  // namespace lockstep
