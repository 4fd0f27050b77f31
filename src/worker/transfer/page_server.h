#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <thread>

#include "comm/kv_channel.h"
#include "worker/fault_injector.h"
#include "worker/transfer/page_messages.h"

namespace lockstep {

// Lets the ranks of decode cells read a prefill rank's pages, on a thread of its own. It knows
// nothing of leases: see plan/transfer.h.
class PageServer {
 public:
  // `address` is numeric, and may be a wildcard. `saboteur` outlives it.
  PageServer(PlaneMap planes, Device device, const std::string& address, FaultInjector& injector);

  std::string card() const { return wire::encode(card_); }
  // A lease keeps reads and steps apart in time, but through other processes. This orders them in
  // memory too: both threads call it before and after they touch pages.
  void synchronise() { turns_.fetch_add(1, std::memory_order_acq_rel); }

 private:
  void run(const std::stop_token& stop);
  std::string answer(const PageRead& read);

  PlaneMap planes_;
  std::unique_ptr<PlaneCopier> copier_;
  std::unique_ptr<KvChannel> channel_;
  FaultInjector& injector_;
  PageServerAddress card_;
  std::atomic<uint64_t> turns_ = 0;
  std::jthread thread_;
};

}  // namespace lockstep
