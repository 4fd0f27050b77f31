#include "worker/transfer/page_server.h"

#include <algorithm>
#include <cstring>

#include "base/channel.h"
#include "base/crypto.h"
#include "base/error.h"
#include "base/log.h"
#include "comm/common.h"

namespace lockstep {
namespace {

constexpr size_t kServerSecretBytes = 16;

}  // namespace

PageServer::PageServer(PlaneMap planes, const RankSetup& setup, FaultInjector& injector)
    : planes_(std::move(planes)),
      page_size_(setup.cell.layout.limits.page_size),
      lane_(setup.cell.layout.place_of(setup.rank).lane),
      epoch_(setup.cell.epoch),
      ticket_key_(setup.cell.ticket_key),
      copier_(make_plane_copier(setup.cell.layout.device, planes_.piece_bytes())),
      channel_(make_ucx_kv_channel(setup.node.address.empty() ? setup.node.page_server_address
                                                              : setup.node.address)),
      injector_(injector),
      address_{channel_->listen(), random_bytes(kServerSecretBytes), planes_.shares()},
      generations_(planes_.pages()),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void PageServer::begin_step(const LaneDelta& delta) {
  for (const PageCopy& load : delta.loads) generations_[load.page.index] = load.page.generation;
  for (const PageAppend& append : delta.appends) {
    for (const PageId page : append.pages) generations_[page.index] = page.generation;
  }
  synchronise();
}

void PageServer::run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { channel_->wake(); });
  while (!stop.stop_requested()) {
    pollfd interest = channel_->arm();
    wait_for({&interest, 1}, comm::WaitTimer::kLongestSleep);
    for (const KvChannel::Event& event : channel_->receive()) {
      if (!event.failure.empty()) {
        readers_.erase(event.link);
        continue;
      }
      try {
        channel_->send(event.link, answer(readers_[event.link], event.bytes));
      } catch (const Error& error) {
        log::warning("refused a read of KV: {}", error.what());
        channel_->close(event.link);
        readers_.erase(event.link);
      }
    }
  }
}

std::string PageServer::answer(Reader& reader, std::string_view message) {
  if (!std::exchange(reader.challenged, true)) return reader.handshake.challenge();
  if (!reader.accepted) {
    auto outcome = reader.handshake.judge(message, {.join_token = address_.secret});
    if (!outcome.proven) fail(ErrorKind::kPeer, "it lacks this rank's secret");
    reader.accepted = true;
    return std::move(outcome.verdict);
  }
  auto read = wire::decode<PageRead>(message);
  if (std::optional<PageTicket>& ticket = read.ticket) {
    if (ticket->lane != lane_ ||
        !same_secret(ticket->signature, ticket->signature_under(ticket_key_, epoch_))) {
      fail(ErrorKind::kPeer, "its ticket is not from this cell's leader");
    }
    reader.ticket = std::move(*ticket);
  }
  return read_pages(read, reader.ticket);
}

std::string PageServer::read_pages(const PageRead& read, const PageTicket& ticket) {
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
  std::string reply(bytes + sizeof(read.serial), '\0');
  synchronise();
  copier_->read(strips, reinterpret_cast<std::byte*>(reply.data()));
  synchronise();
  // After the copy, so that a step that began during it is noticed too.
  char* end = reply.data();
  for (size_t i = 0; i < strips.size(); ++i) {
    const PageTicket::Page& page = ticket.pages[read.slices[i].page];
    if (generations_[page.index] != page.generation) {
      fail(ErrorKind::kPeer, "page {} has gone to another request since its ticket", page.index);
    }
    end += strips[i].bytes();
    const int64_t unfilled =
        &page == &ticket.pages.back() ? page_size_ - ticket.last_page_tokens : 0;
    std::fill(end - strips[i].bytes() / page_size_ * unfilled, end, '\0');
  }
  std::memcpy(end, &read.serial, sizeof(read.serial));
  injector_.while_transferring();
  return reply;
}

}  // namespace lockstep
