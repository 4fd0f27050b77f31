#include "worker/transfer/piece_buffers.h"

#include <algorithm>
#include <tuple>

#include "base/error.h"
#include "base/log.h"

namespace lockstep {

PieceBuffers::PieceBuffers(Device device, int64_t bytes, PlaneCopier& copier, KvChannel& channel)
    : copier_(copier) {
  if (device == Device::kCuda && channel.reaches_gpu_memory()) {
    try {
      allocate(bytes, true, channel);
      return;
    } catch (const Error& error) {
      log::warning("KV for other cells passes through host memory: {}", error.what());
      slots_.clear();
    }
  }
  allocate(bytes, false, channel);
}

void PieceBuffers::allocate(int64_t bytes, bool on_gpu, KvChannel& channel) {
  while (std::ssize(slots_) < kCount) {
    const auto buffer =
        std::make_shared<KvBuffer>(KvBuffer{copier_.allocate(bytes, on_gpu), bytes, on_gpu});
    channel.register_buffer(*buffer);
    slots_.push_back({buffer, &channel});
  }
}

bool PieceBuffers::any_free() const {
  return std::ranges::any_of(slots_, &Slot::free);
}

std::shared_ptr<KvBuffer> PieceBuffers::take(KvChannel& channel, KvChannel::Link link) {
  const auto is_own = [&](const Slot& slot) {
    return slot.channel == &channel && slot.link == link;
  };
  Slot& slot = *std::ranges::min_element(slots_, {}, [&](const Slot& other) {
    return std::tuple(!other.free(), !is_own(other), other.last_use);
  });
  LOCKSTEP_CHECK(slot.free());
  if (!is_own(slot)) {
    KvBuffer& buffer = *slot.buffer;
    if (slot.link.valid() || slot.channel != &channel) {
      slot.channel = nullptr;
      buffer.registration.reset();
      channel.register_buffer(buffer);
    }
    copier_.clear(buffer.memory.get(), buffer.bytes, buffer.on_gpu);
    slot.channel = &channel;
    slot.link = link;
  }
  slot.last_use = ++uses_;
  return slot.buffer;
}

std::string describe_kv_path(Device device, const PieceBuffers& buffers,
                             const std::string& rdma_port) {
  const bool staged = device == Device::kCuda && !buffers.on_gpu();
  return fmt::format("through {} memory{}, {}", buffers.on_gpu() ? "GPU" : "host",
                     staged ? " (this UCX cannot reach the GPU's)" : "",
                     rdma_port.empty() ? "without RDMA" : "on the RDMA port " + rdma_port);
}

}  // namespace lockstep
