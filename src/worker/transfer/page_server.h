#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "comm/common.h"
#include "comm/kv_channel.h"
#include "control/rank_messages.h"
#include "net/handshake.h"
#include "worker/fault_injector.h"
#include "worker/transfer/page_messages.h"
#include "worker/transfer/piece_buffers.h"

namespace lockstep {

// Lets the ranks of decode cells read a prefill rank's pages against a PageTicket, on a thread of
// its own.
class PageServer {
 public:
  // `injector` outlives it.
  PageServer(PlaneMap planes, const RankSetup& setup, const std::string& rdma_port,
             FaultInjector& injector);

  std::string address() const { return wire::encode(address_); }
  // Voids the tickets for the pages that the step hands out. Call it before any of those is
  // written.
  void begin_step(const LaneDelta& delta);
  // A lease keeps reads and steps apart in time, but through other processes. This orders them in
  // memory too: both threads call it before and after they touch pages.
  void synchronise() { turns_.fetch_add(1, std::memory_order_acq_rel); }

 private:
  struct Reader {
    comm::WaitTimer timeout;  // Runs while it has a piece to collect.
    ListenerHandshake handshake{LinkKind::kPages};
    bool challenged = false;
    bool accepted = false;
    bool was_refused = false;
    PageTicket ticket;          // The last that it has shown. Empty unless its signature is good.
    int32_t reads_waiting = 0;  // For a buffer.
    int32_t pieces_offered = 0;
  };

  void run(const std::stop_token& stop);
  void on_event(const KvChannel::Event& event);
  void answer_reads();
  void drop_silent_readers();
  void hang_up(KvChannel::Link link, std::string_view why);
  void refuse(KvChannel::Link link, Reader& reader, const ReadRefused& refusal);
  // It throws a peer error to close the link.
  void on_message(KvChannel::Link link, Reader& reader, std::string_view message);
  // These two throw to refuse the read.
  void answer(KvChannel::Link link, Reader& reader, PageRead read);
  // Into `unchecked_`. Returns how many bytes.
  int64_t read_pages(const PageRead& read, const PageTicket& ticket);

  PlaneMap planes_;
  int32_t lane_;
  uint32_t epoch_;
  std::string ticket_key_;
  Milliseconds deadline_;
  bool on_gpu_;
  std::unique_ptr<PlaneCopier> copier_;
  // A reader may hold the key to its buffers at any time. So pages stay here, on the device, until
  // they are known to be its own.
  std::shared_ptr<std::byte> unchecked_;
  std::unique_ptr<KvChannel> channel_;
  PieceBuffers buffers_;
  FaultInjector& injector_;
  PageServerAddress address_;
  std::map<KvChannel::Link, Reader> readers_;
  std::deque<std::pair<KvChannel::Link, PageRead>> reads_;  // Those that wait for a buffer.
  std::vector<std::atomic<uint32_t>> generations_;          // By page.
  std::atomic<uint64_t> turns_ = 0;
  std::jthread thread_;
};

}  // namespace lockstep
