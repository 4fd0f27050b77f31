#include "worker/transfer/page_fetcher.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "base/channel.h"
#include "base/log.h"
#include "base/overloaded.h"
#include "net/socket.h"

namespace lockstep {
namespace {

// A peer takes this much in one read whatever its planes are, and more only in a single slice.
constexpr int64_t kReadBytes = PlaneMap::kLeastPieceBytes;

}  // namespace

PageFetcher::PageFetcher(PlaneMap planes, const RankSetup& setup, std::string rdma_port,
                         FaultInjector& injector)
    : planes_(std::move(planes)),
      rank_(setup.rank.value),
      deadline_(from_seconds(setup.cell.policy.transfer)),
      rdma_port_(std::move(rdma_port)),
      copier_(make_plane_copier(setup.cell.layout.device)),
      first_channel_(channel_at(setup.node.address.empty() ? "127.0.0.1" : setup.node.address)),
      buffers_(setup.cell.layout.device, planes_.piece_bytes(), *copier_, first_channel_),
      injector_(injector),
      bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!bell_.valid()) fail_errno("cannot create an event descriptor");
  log::info("it fetches KV {}", describe_kv_path(setup.cell.layout.device, buffers_, rdma_port_));
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void PageFetcher::post(Command command) {
  const std::scoped_lock lock(mutex_);
  commands_.push_back(std::move(command));
  first_channel_.wake();
}

std::vector<PullDone> PageFetcher::take_answers() {
  const std::scoped_lock lock(mutex_);
  eventfd_t rings = 0;
  if (!answers_.empty()) eventfd_read(bell_.get(), &rings);
  return std::exchange(answers_, {});
}

void PageFetcher::run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { first_channel_.wake(); });
  copier_->attach_thread();
  while (!stop.stop_requested()) {
    // Arming forgets earlier wakes, so it comes before the look at the commands.
    std::vector<pollfd> interests;
    for (const auto& [address, channel] : channels_) interests.push_back(channel->arm());
    if (std::unique_lock lock(mutex_); commands_.empty()) {
      lock.unlock();
      wait_for(interests, comm::WaitTimer::kLongestSleep);
    }
    for (const auto& [address, channel] : channels_) {
      for (const KvChannel::Event& event : channel->receive()) {
        const auto peer = connected_.find({channel.get(), event.link});
        if (peer != connected_.end()) on_event(*peer->second, event);
      }
    }
    std::vector<Command> commands;
    {
      const std::scoped_lock lock(mutex_);
      commands.swap(commands_);
    }
    for (Command& command : commands) {
      std::visit(Overloaded{[&](SetKvSource& source) { set_source(std::move(source)); },
                            [&](const Pull& pull) { begin(pull); }},
                 command);
    }
    attend_to_peers();
  }
}

void PageFetcher::set_source(SetKvSource source) {
  const KvSourceId id = source.source;
  if (!source.lanes.empty()) {
    sources_.emplace(id, std::move(source));
    return;
  }
  sources_.erase(id);
  for (auto lane = lanes_.lower_bound({id, 0}); lane != lanes_.end() && lane->first.first == id;) {
    for (Peer& peer : lane->second.peers) drop(peer, "its cell has been lost");
    lane = lanes_.erase(lane);
  }
}

void PageFetcher::begin(const Pull& pull) {
  int64_t& pieces = (pulls_[pull.serial] = {pull.from}).pieces_due;
  SourceLane* lane = nullptr;
  try {
    lane = &lane_of(pull);
  } catch (const Error& error) {
    return answer(pull.serial, error.what());
  }
  for (const SliceSource& route : lane->routes) {
    std::deque<Piece>& queue = lane->peers[route.holder].unsent;
    for (int32_t i = 0; i < std::ssize(pull.to); ++i) {
      if (!planes_.has(route.plane, pull.to[i].index)) continue;
      const StridedBlock strip = planes_.locate({route.plane, pull.to[i].index, route.columns});
      if (queue.empty() || queue.back().pull != pull.serial ||
          queue.back().bytes + strip.bytes() > kReadBytes) {
        queue.push_back({.pull = pull.serial});
        ++pieces;
      }
      queue.back().slices.push_back({route.holders_plane, i, route.columns});
      queue.back().strips.push_back(strip);
      queue.back().bytes += strip.bytes();
    }
  }
  if (pieces == 0) answer(pull.serial, "");  // This rank has no plane of that cache group.
}

PageFetcher::SourceLane& PageFetcher::lane_of(const Pull& pull) {
  const LaneKey key{pull.source, pull.from.lane};
  if (const auto known = lanes_.find(key); known != lanes_.end()) return known->second;
  const auto source = sources_.find(pull.source);
  if (source == sources_.end() || key.second < 0 ||
      key.second >= std::ssize(source->second.lanes)) {
    fail(ErrorKind::kPeer, "it has no lane {}", key.second);
  }
  SourceLane lane;
  std::vector<std::vector<PlaneShare>> holders;
  for (const KvSourceRank& rank : source->second.lanes[key.second]) {
    lane.peers.push_back(
        {rank, wire::decode<PageServerAddress>(rank.page_server), comm::WaitTimer(deadline_)});
    holders.push_back(lane.peers.back().server.shares);
  }
  lane.routes = find_routes(planes_.shares(), holders, rank_);
  return lanes_.emplace(key, std::move(lane)).first->second;
}

KvChannel& PageFetcher::channel_at(const std::string& local_address) {
  if (!channels_.contains(local_address)) {
    channels_.emplace(local_address, make_ucx_kv_channel(local_address, rdma_port_));
  }
  return *channels_.at(local_address);
}

void PageFetcher::connect(Peer& peer) {
  KvChannel& channel = channel_at(address_facing(peer.source.address));
  peer.link = channel.connect(peer.source.address, peer.server.port);
  peer.channel = &channel;
  peer.handshake.emplace(LinkKind::kPages, Credentials{.join_token = peer.server.secret}, "");
  peer.ticketed_pull = -1;
  peer.timeout.reset();
  connected_[{&channel, peer.link}] = &peer;
  channel.send(peer.link, "challenge me");
}

void PageFetcher::attend_to_peers() {
  std::vector<Peer*> asking;
  for (auto& [key, lane] : lanes_) {
    for (Peer& peer : lane.peers) {
      keep_connected(peer);
      if (peer.channel != nullptr && !peer.handshake && !peer.unsent.empty())
        asking.push_back(&peer);
    }
  }
  // The oldest pull has the first claim to buffers.
  std::ranges::sort(asking, {}, [](const Peer* peer) { return peer->unsent.front().pull; });
  for (Peer* peer : asking) {
    try {
      send_reads(*peer);
    } catch (const Error& error) {
      drop(*peer, error.what());
    }
  }
}

void PageFetcher::keep_connected(Peer& peer) {
  if (peer.channel == nullptr) {
    try {
      if (!peer.unsent.empty()) connect(peer);
    } catch (const Error& error) {
      drop(peer, error.what());
    }
    return;
  }
  if (peer.sent.empty() && !peer.handshake) {
    peer.timeout.reset();
  } else if (peer.timeout.exhausted()) {
    drop(peer,
         fmt::format("no answer in {:g} s (--transfer-timeout)", peer.timeout.deadline_seconds()));
  }
}

void PageFetcher::send_reads(Peer& peer) {
  for (; !peer.unsent.empty() && std::ssize(peer.sent) < kReadsInFlight && buffers_.any_free();
       peer.unsent.pop_front()) {
    Piece& piece = peer.unsent.front();
    const auto pull = pulls_.find(piece.pull);
    if (pull == pulls_.end()) continue;
    piece.buffer = buffers_.take(*peer.channel, peer.link);
    PageRead read{.serial = next_read_++, .slices = std::move(piece.slices)};
    if (std::exchange(peer.ticketed_pull, piece.pull) != piece.pull) {
      read.ticket = pull->second.ticket;
    }
    peer.channel->expect_piece(peer.link, {read.serial, piece.buffer, piece.bytes});
    peer.channel->send(peer.link, wire::encode(read));
    peer.sent.emplace(read.serial, std::move(piece));
  }
}

void PageFetcher::continue_handshake(Peer& peer, std::string_view message) {
  DialerHandshake& handshake = peer.handshake.value();
  try {
    if (auto response = handshake.on_message(message)) {
      peer.channel->send(peer.link, std::move(*response));
    }
  } catch (const Error&) {
    return drop(peer, "what listens there is not that rank");
  }
  if (handshake.proven()) peer.handshake.reset();
}

void PageFetcher::on_event(Peer& peer, const KvChannel::Event& event) {
  if (!event.failure.empty()) return drop(peer, event.failure);
  if (peer.handshake) return continue_handshake(peer, event.bytes);
  if (!event.piece) return on_refusal(peer, event.bytes);
  const auto arrived = peer.sent.extract(*event.piece);
  if (!arrived) return;  // It was refused as well.
  peer.timeout.reset();
  const Piece& piece = arrived.mapped();
  const auto pull = pulls_.find(piece.pull);
  if (pull == pulls_.end()) return;
  injector_.while_transferring();
  try {
    copier_->write(piece.strips, piece.buffer->memory.get());
  } catch (const Error& error) {
    return answer(piece.pull, describe_failure(peer, error.what()));
  }
  if (--pull->second.pieces_due == 0) answer(piece.pull, "");
}

// It fails only the pull of that read.
void PageFetcher::on_refusal(Peer& peer, std::string_view message) {
  ReadRefused refusal;
  try {
    refusal = wire::decode<ReadRefused>(message);
  } catch (const Error&) {
    return drop(peer, "it sent a message in place of KV");
  }
  const auto refused = peer.sent.extract(refusal.serial);
  if (!refused) return drop(peer, "it refused a read that was not under way");
  peer.channel->forget_piece(peer.link, refusal.serial);
  peer.timeout.reset();
  answer(refused.mapped().pull, describe_failure(peer, refusal.reason));
}

std::string PageFetcher::describe_failure(const Peer& peer, std::string_view why) const {
  return fmt::format("rank {} could not read from its rank {} at {} port {}: {}", rank_,
                     peer.source.rank.value, peer.source.address, peer.server.port, why);
}

// The next pull that needs this peer connects anew.
void PageFetcher::drop(Peer& peer, const std::string& why) {
  const std::string failure = describe_failure(peer, why);
  for (const Piece& piece : std::exchange(peer.unsent, {})) answer(piece.pull, failure);
  for (const auto& [serial, piece] : std::exchange(peer.sent, {})) answer(piece.pull, failure);
  if (peer.channel == nullptr) return;
  peer.channel->close(peer.link);
  connected_.erase({std::exchange(peer.channel, nullptr), peer.link});
}

void PageFetcher::answer(int64_t pull, std::string failure) {
  if (pulls_.erase(pull) == 0) return;
  const std::scoped_lock lock(mutex_);
  answers_.push_back({pull, std::move(failure)});
  eventfd_write(bell_.get(), 1);
}

}  // namespace lockstep
