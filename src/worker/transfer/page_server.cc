#include "worker/transfer/page_server.h"

#include "base/channel.h"
#include "base/crypto.h"
#include "base/error.h"
#include "base/log.h"

namespace lockstep {
namespace {

constexpr size_t kServerSecretBytes = 16;

}  // namespace

PageServer::PageServer(PlaneMap planes, const RankSetup& setup, const std::string& rdma_port,
                       FaultInjector& injector)
    : planes_(std::move(planes)),
      lane_(setup.cell.layout.place_of(setup.rank).lane),
      epoch_(setup.cell.epoch),
      ticket_key_(setup.cell.ticket_key),
      deadline_(from_seconds(setup.cell.policy.transfer)),
      on_gpu_(setup.cell.layout.device == Device::kCuda),
      copier_(make_plane_copier(setup.cell.layout.device)),
      unchecked_(copier_->allocate(planes_.piece_bytes(), on_gpu_)),
      channel_(make_ucx_kv_channel(
          setup.node.address.empty() ? setup.node.page_server_address : setup.node.address,
          rdma_port)),
      buffers_(setup.cell.layout.device, planes_.piece_bytes(), *copier_, *channel_),
      injector_(injector),
      address_{channel_->listen(), random_bytes(kServerSecretBytes), planes_.shares()},
      generations_(planes_.pages()) {
  log::info("it serves KV {}", describe_kv_path(setup.cell.layout.device, buffers_, rdma_port));
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void PageServer::begin_step(const LaneDelta& delta) {
  for (const PageCopy& load : delta.loads) generations_[load.page.index] = load.page.generation;
  for (const PageAppend& append : delta.appends) {
    for (const PageId page : append.pages) generations_[page.index] = page.generation;
  }
  for (const WindowAppend& append : delta.window_appends) {
    generations_[append.page.page.index] = append.page.page.generation;
  }
  synchronise();
}

void PageServer::run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { channel_->wake(); });
  copier_->attach_thread();
  while (!stop.stop_requested()) {
    pollfd interest = channel_->arm();
    wait_for({&interest, 1}, comm::WaitTimer::kLongestSleep);
    for (const KvChannel::Event& event : channel_->receive()) on_event(event);
    drop_silent_readers();
    answer_reads();
  }
}

void PageServer::on_event(const KvChannel::Event& event) {
  if (!event.failure.empty()) {
    readers_.erase(event.link);
  } else if (!event.piece) {
    Reader& reader =
        readers_.try_emplace(event.link, Reader{comm::WaitTimer(deadline_)}).first->second;
    try {
      on_message(event.link, reader, event.bytes);
    } catch (const Error& error) {
      hang_up(event.link, error.what());
    }
  } else if (const auto reader = readers_.find(event.link); reader != readers_.end()) {
    --reader->second.pieces_offered;
    reader->second.timeout.reset();
  }
}

void PageServer::on_message(KvChannel::Link link, Reader& reader, std::string_view message) {
  if (!std::exchange(reader.challenged, true)) {
    return channel_->send(link, reader.handshake.challenge());
  }
  if (!reader.accepted) {
    auto outcome = reader.handshake.judge(message, {.join_token = address_.secret});
    if (!outcome.proven) fail(ErrorKind::kPeer, "it lacks this rank's secret");
    reader.accepted = true;
    return channel_->send(link, std::move(outcome.verdict));
  }
  // Twice, since a read may overtake the news that the piece before it has arrived.
  if (++reader.reads_waiting + reader.pieces_offered > 2 * kReadsInFlight) {
    fail(ErrorKind::kPeer, "it has too many reads under way");
  }
  reads_.emplace_back(link, wire::decode<PageRead>(message));
}

void PageServer::answer_reads() {
  for (; !reads_.empty() && buffers_.any_free(); reads_.pop_front()) {
    auto& [link, read] = reads_.front();
    const auto reader = readers_.find(link);
    if (reader == readers_.end()) continue;
    const int64_t serial = read.serial;
    try {
      answer(link, reader->second, std::move(read));
    } catch (const Error& error) {
      refuse(link, reader->second, {serial, error.what()});
    }
  }
}

// This frees no buffer by itself: the channel lets go of those when UCX has ended their sends.
void PageServer::drop_silent_readers() {
  std::vector<KvChannel::Link> silent;
  for (auto& [link, reader] : readers_) {
    if (reader.pieces_offered > 0 && reader.timeout.exhausted()) silent.push_back(link);
  }
  for (const KvChannel::Link link : silent) {
    hang_up(link, fmt::format("it has collected nothing for {:g} s (--transfer-timeout)",
                              readers_.at(link).timeout.deadline_seconds()));
  }
}

// The decode cell hears of every refusal, so one warning for each link is enough.
void PageServer::refuse(KvChannel::Link link, Reader& reader, const ReadRefused& refusal) {
  log::write(
      std::exchange(reader.was_refused, true) ? log::Level::kDebug : log::Level::kWarning,
      fmt::format("refused a read of KV by {}: {}", channel_->peer_of(link), refusal.reason));
  channel_->send(link, wire::encode(refusal));
}

void PageServer::hang_up(KvChannel::Link link, std::string_view why) {
  log::warning("closed the KV link of {}: {}", channel_->peer_of(link), why);
  channel_->close(link);
  readers_.erase(link);
}

void PageServer::answer(KvChannel::Link link, Reader& reader, PageRead read) {
  --reader.reads_waiting;
  if (std::optional<PageTicket>& ticket = read.ticket) {
    reader.ticket = {};
    if (ticket->lane != lane_ ||
        !same_secret(ticket->signature, ticket->signature_under(ticket_key_, epoch_))) {
      fail(ErrorKind::kPeer, "its ticket is not from this cell's leader");
    }
    reader.ticket = std::move(*ticket);
  }
  const int64_t bytes = read_pages(read, reader.ticket);
  std::shared_ptr<KvBuffer> buffer = buffers_.take(*channel_, link);
  const StridedBlock checked{unchecked_.get(), 1, bytes, bytes};
  copier_->read({&checked, 1}, buffer->memory.get());
  injector_.while_transferring();
  if (reader.pieces_offered++ == 0) reader.timeout.reset();
  channel_->send_piece(link, {read.serial, std::move(buffer), bytes});
}

int64_t PageServer::read_pages(const PageRead& read, const PageTicket& ticket) {
  if (read.slices.empty()) fail(ErrorKind::kPeer, "it asks for nothing");
  std::vector<StridedBlock> strips;
  int64_t bytes = 0;
  for (const PageSlice& slice : read.slices) {
    if (slice.page < 0 || slice.page >= std::ssize(ticket.pages)) {
      fail(ErrorKind::kPeer, "it asks for a page that is not on its ticket");
    }
    strips.push_back(planes_.locate({slice.plane, ticket.pages[slice.page].index, slice.columns}));
    bytes += strips.back().bytes();
    if (bytes > planes_.piece_bytes()) fail(ErrorKind::kPeer, "it asks for too much at once");
  }
  synchronise();
  copier_->read(strips, unchecked_.get());
  synchronise();
  // After the copy, so that a step that began during it is noticed too.
  std::byte* end = unchecked_.get();
  for (size_t i = 0; i < strips.size(); ++i) {
    const PageTicket::Page& page = ticket.pages[read.slices[i].page];
    if (generations_[page.index] != page.generation) {
      fail(ErrorKind::kPeer, "page {} has gone to another request since its ticket", page.index);
    }
    end += strips[i].bytes();
    if (&page != &ticket.pages.back()) continue;
    const int64_t filled = planes_.rows_filled(read.slices[i].plane, ticket.last_page_tokens);
    const int64_t unfilled = (strips[i].rows - filled) * strips[i].width;
    if (unfilled > 0) copier_->clear(end - unfilled, unfilled, on_gpu_);
  }
  return bytes;
}

}  // namespace lockstep
