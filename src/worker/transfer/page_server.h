#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "comm/kv_channel.h"
#include "control/rank_messages.h"
#include "net/handshake.h"
#include "worker/fault_injector.h"
#include "worker/transfer/page_messages.h"

namespace lockstep {

// Lets the ranks of decode cells read a prefill rank's pages against a PageTicket, on a thread of
// its own.
class PageServer {
 public:
  // `injector` outlives it.
  PageServer(PlaneMap planes, const RankSetup& setup, FaultInjector& injector);

  std::string address() const { return wire::encode(address_); }
  // Voids the tickets for the pages that the step hands out. Call it before any of those is
  // written.
  void begin_step(const LaneDelta& delta);
  // A lease keeps reads and steps apart in time, but through other processes. This orders them in
  // memory too: both threads call it before and after they touch pages.
  void synchronise() { turns_.fetch_add(1, std::memory_order_acq_rel); }

 private:
  struct Reader {
    ListenerHandshake handshake{LinkKind::kPages};
    bool challenged = false;
    bool accepted = false;
    PageTicket ticket;  // The last that it has shown, whose signature is good.
  };

  void run(const std::stop_token& stop);
  // Throws a peer error to close the link.
  std::string answer(Reader& reader, std::string_view message);
  std::string read_pages(const PageRead& read, const PageTicket& ticket);

  PlaneMap planes_;
  int32_t page_size_;
  int32_t lane_;
  uint32_t epoch_;
  std::string ticket_key_;
  std::unique_ptr<PlaneCopier> copier_;
  std::unique_ptr<KvChannel> channel_;
  FaultInjector& injector_;
  PageServerAddress address_;
  std::map<KvChannel::Link, Reader> readers_;
  std::vector<std::atomic<uint32_t>> generations_;  // By page.
  std::atomic<uint64_t> turns_ = 0;
  std::jthread thread_;
};

}  // namespace lockstep
