#pragma once

#include <poll.h>

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <variant>
#include <vector>

#include "base/file.h"
#include "comm/common.h"
#include "comm/kv_channel.h"
#include "control/rank_messages.h"
#include "worker/fault_injector.h"
#include "worker/transfer/page_messages.h"

namespace lockstep {

// Fills a decode rank's pages from the ranks of prefill cells, on a thread of its own. Only that
// thread writes them, and never for a pull that it has answered: bytes that come late are dropped.
class PageFetcher {
 public:
  using SequenceRequest = std::variant<MeetSource, Pull>;

  // `saboteur` outlives it.
  PageFetcher(PlaneMap planes, const RankSetup& setup, FaultInjector& injector);

  void post(SequenceRequest order);
  std::vector<PullDone> take_answers();
  pollfd interest() const { return {.fd = bell_.get(), .events = POLLIN}; }

 private:
  // One read, and where its answer goes.
  struct Piece {
    int64_t pull = 0;
    std::vector<Patch> patches;
    std::vector<Strip> strips;
    int64_t bytes = 0;
  };
  // A prefill rank that this one has work with, or has had.
  struct Peer {
    SourceRank who;
    PageServerAddress card;
    comm::WaitBackoff patience;
    KvChannel::Link link;
    std::deque<Piece> unsent;
    std::map<int64_t, Piece> sent;  // By the serial of their read.
  };
  struct SourceLane {
    std::vector<Peer> peers;
    std::vector<Route> routes;
  };
  using LaneKey = std::pair<SourceId, int32_t>;

  void run(const std::stop_token& stop);
  void meet(MeetSource source);
  void begin(const Pull& pull);
  SourceLane& lane_of(const Pull& pull);
  void send_reads(Peer& peer);
  void on_event(Peer& peer, const KvChannel::Event& event);
  void drop(Peer& peer, const std::string& why);
  void answer(int64_t pull, std::string failure);

  PlaneMap planes_;
  int32_t rank_;
  Milliseconds deadline_;
  std::unique_ptr<PlaneCopier> copier_;
  std::unique_ptr<KvChannel> channel_;
  FaultInjector& injector_;

  std::map<SourceId, MeetSource> sources_;
  std::map<LaneKey, SourceLane> lanes_;
  std::map<KvChannel::Link, Peer*> connected_;
  std::map<int64_t, int64_t> pieces_due_;  // Of each pull not yet answered.
  int64_t next_read_ = 0;

  UniqueFd bell_;
  std::mutex mutex_;  // Guards the next two.
  std::vector<SequenceRequest> orders_;
  std::vector<PullDone> answers_;
  std::jthread thread_;
};

}  // namespace lockstep
