#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "plan/engine.h"
#include "plan/layout.h"
#include "plan/step.h"
#include "plan/transfer.h"
#include "sched/job.h"
#include "sched/page_ledger.h"

namespace lockstep {

// The leases that one lane of a decode cell has asked for, and the pulls that fill their pages.
// A pull holds its pages until every rank has answered it, whatever has become of its request.
class KvImports {
 public:
  // How a lease has ended.
  struct Outcome {
    RequestId id;
    std::optional<LeaseRevoked> failure;
    int32_t cached_tokens = 0;  // On the prefill cell.
  };

  // `ledger` outlives it.
  KvImports(PageLedger& ledger, const Layout& layout, int32_t lane);
  static int64_t lane_of(LeaseId lease_id) { return lease_id.value >> kSerialBits; }

  // Asks for the positions of a job, just admitted, from `confirmed` up to `planned`, and for its
  // windows.
  LeaseId open(const Job& job);
  // The prefill cell hears of it only when the lease's pulls have ended. It would refuse a read of
  // pages that it has reused, and warn of that.
  // This and on_kv_reply do nothing if the lease has ended.
  void abandon(LeaseId lease_id);

  std::optional<Outcome> on_kv_reply(KvSourceId source, KvReply reply);
  // Throws a peer error if there is no such pull.
  std::optional<Outcome> on_pull_done(PullDone done);

  void add_pulls(int64_t last_answered, std::vector<Pull>& pulls);
  void move_kv_requests_to(std::vector<AddressedKvRequest>& kv_requests);

  bool empty() const { return leases_.empty() && pulls_.empty(); }
  void add_load_to(LoadStatus& load) const;
  void add_claims_to(std::vector<PageLedger::Claim>& claims) const;

 private:
  static constexpr int kSerialBits = 44;

  struct Lease {
    RequestId id;
    std::string address;
    // The step that admits its request. That may still be saving these pages to the host tier.
    int64_t admitted_in = 0;
    int32_t tokens = 0;
    std::vector<PageId> unpulled;
    KvSourceId source;
    std::vector<PageTicket> offered;  // Not being pulled yet.
    int64_t unoffered = 0;            // Pages.
    int32_t cached_tokens = 0;        // On the prefill cell.
    int32_t open_pulls = 0;

    bool filled() const { return unpulled.empty() && open_pulls == 0; }
  };
  struct OpenPull {
    LeaseId lease_id;
    std::vector<PageId> pages;
    int32_t answers_due = 0;
  };
  using Leases = std::map<LeaseId, Lease>;

  void send_kv_request(Leases::iterator lease, decltype(KvRequest::body) body);
  void release_once_pulled(Leases::iterator abandoned);
  Outcome give_up(Leases::iterator lease, std::string why);
  Outcome close(Leases::iterator lease, std::optional<LeaseRevoked> failure);

  PageLedger& ledger_;
  int32_t page_size_;
  int32_t ranks_;
  int64_t next_lease_id_;
  int64_t next_serial_ = 0;
  Leases leases_;
  Leases abandoned_;              // With pulls still open.
  std::vector<LeaseId> offered_;  // Leases that may have pages to pull.
  std::unordered_map<int64_t, OpenPull> pulls_;
  std::vector<AddressedKvRequest> kv_requests_;
  int64_t transferred_tokens_ = 0;
  int64_t failures_ = 0;
};

}  // namespace lockstep
