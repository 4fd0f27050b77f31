#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "backend/tier/plane_copier.h"
#include "comm/kv_channel.h"

namespace lockstep {

// The registered buffers through which a rank's KV passes to or from other cells. The cache itself
// is never registered, since one key would open every request's pages.
//
// A buffer serves one link at a time. Before it serves another, the old link's key to it is revoked
// and its contents are wiped.
class PieceBuffers {
 public:
  // Eight links can be busy before any buffer has to be registered anew.
  static constexpr int kCount = 32;

  // They lie on the GPU if `device` is one and `channel` can register its memory, and otherwise in
  // host memory. `copier` outlives it.
  PieceBuffers(Device device, int64_t bytes, PlaneCopier& copier, KvChannel& channel);

  bool on_gpu() const { return slots_.front().buffer->on_gpu; }
  // A buffer is free once nothing else holds it.
  bool any_free() const;
  // A free one, registered with `channel`. Throws a system error if that fails.
  std::shared_ptr<KvBuffer> take(KvChannel& channel, KvChannel::Link link);

 private:
  struct Slot {
    std::shared_ptr<KvBuffer> buffer;
    KvChannel* channel = nullptr;  // That it is registered with.
    KvChannel::Link link;          // Invalid until one has used it.
    int64_t last_use = 0;

    bool free() const { return buffer.use_count() == 1; }
  };

  void allocate(int64_t bytes, bool on_gpu, KvChannel& channel);

  PlaneCopier& copier_;
  std::vector<Slot> slots_;
  int64_t uses_ = 0;
};

// For the log, as in "through GPU memory, on the RDMA port mlx5_0:1".
std::string describe_kv_path(Device device, const PieceBuffers& buffers,
                             const std::string& rdma_port);

}  // namespace lockstep
