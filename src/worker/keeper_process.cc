#include "worker/keeper_process.h"

#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <list>

#include "backend/weight_arena.h"
#include "base/channel.h"
#include "base/descriptor_socket.h"
#include "base/error.h"
#include "base/shared_memory.h"
#include "control/keeper_messages.h"

namespace lockstep {
namespace {

class Keeper {
 public:
  void run() {
    while (!supervisor_.closed()) {
      std::array interests = {pollfd{.fd = supervisor_.fd(), .events = POLLIN},
                              pollfd{.fd = rank_.fd(), .events = POLLIN}};
      wait_for(interests, std::chrono::hours(1));
      if (auto handover = supervisor_.receive({}); handover && !handover->descriptors.empty()) {
        rank_ = DescriptorSocket(std::move(handover->descriptors[0]));
      }
      if (const auto request = rank_.receive({})) answer(request->bytes);
    }
  }

 private:
  struct Arena {
    explicit Arena(const OpenArena& request)
        : request(request),
          memory(request.device == Device::kCuda ? create_cuda_arena(request.gpu, request.bytes)
                                                 : create_cpu_arena(request.bytes)),
          label(SharedMemory::create(request.label_bytes)) {}

    OpenArena request;
    std::unique_ptr<ArenaOwner> memory;
    SharedMemory label;
  };

  void answer(std::string_view bytes) {
    KeeperAnswer answer;
    std::vector<int> descriptors;
    try {
      descriptors = std::visit([this](const auto& request) { return carry_out(request); },
                               wire::decode<KeeperRequest>(bytes));
    } catch (const Error& error) {
      answer.error = error.what();
    }
    rank_.send(wire::encode(answer), descriptors);
  }

  std::vector<int> carry_out(const OpenArena& request) {
    auto arena = std::ranges::find(arenas_, request, &Arena::request);
    if (arena == arenas_.end()) {
      std::erase_if(arenas_, [&](const Arena& one) { return one.request.key == request.key; });
      arena = arenas_.emplace(arenas_.end(), request);
    }
    return {arena->memory->descriptor(), arena->label.fd()};
  }

  std::vector<int> carry_out(const RetainArenas& request) {
    std::erase_if(arenas_, [&](const Arena& arena) {
      return std::ranges::count(request.keys, arena.request.key) == 0;
    });
    return {};
  }

  DescriptorSocket supervisor_{UniqueFd(kKeeperSupervisorFd)};
  DescriptorSocket rank_{UniqueFd()};
  std::list<Arena> arenas_;
};

}  // namespace

int run_keeper_process() {
  prctl(PR_SET_NAME, "lockstep:keeper");
  Keeper().run();
  return 0;
}

}  // namespace lockstep
