#pragma once

#include <poll.h>

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <variant>
#include <vector>

#include "base/file.h"
#include "comm/common.h"
#include "comm/kv_channel.h"
#include "control/rank_messages.h"
#include "net/handshake.h"
#include "worker/fault_injector.h"
#include "worker/transfer/page_messages.h"
#include "worker/transfer/piece_buffers.h"

namespace lockstep {

// Fills a decode rank's pages from the ranks of prefill cells, on a thread of its own. Only that
// thread writes them, and never for a pull that it has answered. The network writes only to
// PieceBuffers, and bytes that come late stay there.
class PageFetcher {
 public:
  using Command = std::variant<SetKvSource, Pull>;

  // `injector` outlives it.
  PageFetcher(PlaneMap planes, const RankSetup& setup, std::string rdma_port,
              FaultInjector& injector);

  void post(Command command);
  std::vector<PullDone> take_answers();
  pollfd interest() const { return {.fd = bell_.get(), .events = POLLIN}; }

 private:
  // One read, and where its answer goes.
  struct Piece {
    int64_t pull = 0;
    std::vector<PageSlice> slices;
    std::vector<StridedBlock> strips;
    int64_t bytes = 0;
    std::shared_ptr<KvBuffer> buffer;  // Once it has been asked for.
  };
  // A prefill rank that this one has work with, or has had.
  struct Peer {
    KvSourceRank source;
    PageServerAddress server;
    comm::WaitTimer timeout;
    // While it is connected:
    KvChannel* channel = nullptr;
    KvChannel::Link link;
    std::optional<DialerHandshake> handshake;
    int64_t ticketed_pull = -1;  // The pull whose ticket it has been shown last.

    std::deque<Piece> unsent;
    std::map<int64_t, Piece> sent;  // By the serial of their read.
  };
  struct SourceLane {
    std::vector<Peer> peers;
    std::vector<SliceSource> routes;
  };
  struct OpenPull {
    PageTicket ticket;
    int64_t pieces_due = 0;
  };
  using LaneKey = std::pair<KvSourceId, int32_t>;

  void run(const std::stop_token& stop);
  void set_source(SetKvSource source);
  void begin(const Pull& pull);
  SourceLane& lane_of(const Pull& pull);
  KvChannel& channel_at(const std::string& local_address);
  void connect(Peer& peer);
  void attend_to_peers();
  void keep_connected(Peer& peer);
  void send_reads(Peer& peer);
  void continue_handshake(Peer& peer, std::string_view message);
  void on_event(Peer& peer, const KvChannel::Event& event);
  void on_refusal(Peer& peer, std::string_view message);
  std::string describe_failure(const Peer& peer, std::string_view why) const;
  void drop(Peer& peer, const std::string& why);
  void answer(int64_t pull, std::string failure);

  PlaneMap planes_;
  int32_t rank_;
  Milliseconds deadline_;
  std::string rdma_port_;
  std::unique_ptr<PlaneCopier> copier_;
  // By this node's address. UCX listens on every interface that it is given, so each channel has
  // only one, and another is opened only for a prefill rank that is reached by another.
  std::map<std::string, std::unique_ptr<KvChannel>> channels_;
  KvChannel& first_channel_;
  PieceBuffers buffers_;
  FaultInjector& injector_;

  std::map<KvSourceId, SetKvSource> sources_;
  std::map<LaneKey, SourceLane> lanes_;
  std::map<std::pair<KvChannel*, KvChannel::Link>, Peer*> connected_;
  std::map<int64_t, OpenPull> pulls_;  // By serial, until they are answered.
  int64_t next_read_ = 0;

  UniqueFd bell_;
  std::mutex mutex_;  // Guards the next two.
  std::vector<Command> commands_;
  std::vector<PullDone> answers_;
  std::jthread thread_;
};

}  // namespace lockstep
