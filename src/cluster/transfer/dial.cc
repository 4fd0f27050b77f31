#include "cluster/transfer/dial.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "base/error.h"
#include "cluster/socket.h"

namespace lockstep {

Dial::Dial(std::string address, Milliseconds limit) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_errno("cannot connect");
  ended_ = UniqueFd(ends[0]);
  std::packaged_task task([address = std::move(address), limit] {
    return connect_to(Endpoint::parse(address), limit);
  });
  socket_ = task.get_future();
  std::thread([task = std::move(task), running = UniqueFd(ends[1])]() mutable { task(); }).detach();
}

UniqueFd Dial::take() {
  return socket_.wait_for(Milliseconds(0)) == std::future_status::ready ? socket_.get()
                                                                        : UniqueFd();
}

}  // namespace lockstep
