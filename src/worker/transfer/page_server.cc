#include "worker/transfer/page_server.h"

#include <sys/random.h>

#include <cstring>

#include "base/error.h"
#include "base/log.h"

namespace lockstep {
namespace {

std::string make_secret() {
  std::string secret(16, '\0');
  if (getentropy(secret.data(), secret.size()) != 0) fail_errno("cannot get random bytes");
  return secret;
}

// In a time that says nothing of where they differ.
bool same_secret(std::string_view ours, std::string_view theirs) {
  if (ours.size() != theirs.size()) return false;
  unsigned difference = 0;
  for (size_t i = 0; i < ours.size(); ++i) difference |= static_cast<uint8_t>(ours[i] ^ theirs[i]);
  return difference == 0;
}

}  // namespace

PageServer::PageServer(PlaneMap planes, Device device, const std::string& address,
                       FaultInjector& injector)
    : planes_(std::move(planes)),
      copier_(make_plane_copier(device, planes_.piece_bytes())),
      channel_(make_ucx_kv_channel(address)),
      injector_(injector),
      card_{channel_->listen(), make_secret(), planes_.shares()},
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void PageServer::run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { channel_->wake(); });
  while (!stop.stop_requested()) {
    for (const KvChannel::Event& event : channel_->receive()) {
      if (!event.failure.empty()) continue;
      try {
        channel_->send(event.link, answer(wire::decode<PageRead>(event.bytes)));
      } catch (const Error& error) {
        log::warning("refused a read of KV: {}", error.what());
        channel_->close(event.link);
      }
    }
  }
}

std::string PageServer::answer(const PageRead& read) {
  if (!same_secret(card_.secret, read.secret)) fail(ErrorKind::kPeer, "it lacks the secret");
  std::vector<Strip> strips;
  int64_t bytes = 0;
  for (const Patch& patch : read.patches)
    bytes += strips.emplace_back(planes_.locate(patch)).bytes();
  if (bytes > planes_.piece_bytes()) fail(ErrorKind::kPeer, "it asks for {} bytes at once", bytes);
  std::string reply(bytes + sizeof(read.serial), '\0');
  synchronise();
  copier_->read(strips, reinterpret_cast<std::byte*>(reply.data()));
  synchronise();
  std::memcpy(&reply[bytes], &read.serial, sizeof(read.serial));
  injector_.while_transferring();
  return reply;
}

}  // namespace lockstep
