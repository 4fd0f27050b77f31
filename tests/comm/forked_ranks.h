#pragma once

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <functional>
#include <new>
#include <thread>

#include "base/shared_memory.h"
#include "comm/transport.h"

namespace lockstep::test {

// Runs `body` in a child process, which exits with 1 if it throws or fails an expectation.
inline pid_t fork_child(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(120);
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  std::fflush(nullptr);
  _exit(::testing::Test::HasFailure() ? 1 : 0);
}

inline int wait_status(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

// One process for each rank of a layout, connected by UCX.
class ForkedRanks {
 public:
  using Body = std::function<void(Transport&, int rank)>;

  explicit ForkedRanks(Layout given) : layout(std::move(given)) {
    layout.groups = make_groups(layout);
  }

  Layout layout;
  Milliseconds deadline{60'000};
  std::function<void(TransportOptions&)> prepare = [](TransportOptions&) {};
  int victim = -1;  // The rank whose body kills it.

  void run(const Body& body) {
    run_unconnected([&](int rank) { body(*connect(rank), rank); });
  }

  void run_unconnected(const std::function<void(int rank)>& body) const {
    std::vector<pid_t> children(layout.world_size());
    for (int rank = 0; rank < layout.world_size(); ++rank) {
      children[rank] = fork_child([&] { body(rank); });
    }
    for (int rank = 0; rank < layout.world_size(); ++rank) {
      EXPECT_EQ(wait_status(children[rank]), rank == victim ? SIGKILL : 0) << "rank " << rank;
    }
  }

  // Every rank gives its address, and gets all.
  std::vector<std::string> swap_addresses(int rank, const std::string& own) {
    auto& address = board_->addresses.at(rank);
    board_->sizes[rank] = own.copy(address.data(), address.size());
    meet();
    std::vector<std::string> addresses(layout.world_size());
    for (size_t i = 0; i < addresses.size(); ++i) {
      addresses[i].assign(board_->addresses[i].data(), board_->sizes[i]);
    }
    meet();
    return addresses;
  }

  // Waits for every rank, without the transport.
  void meet() {
    ++board_->arrivals;
    ++meetings_;
    while (board_->arrivals < meetings_ * layout.world_size()) {
      std::this_thread::sleep_for(Milliseconds(5));
    }
  }

 private:
  struct Board {
    std::atomic<int> arrivals;
    std::array<size_t, 32> sizes;
    std::array<std::array<char, 8192>, 32> addresses;
  };

  std::unique_ptr<Transport> connect(int rank) {
    TransportOptions options{.rank = {rank}, .deadline = deadline};
    prepare(options);
    std::unique_ptr<Transport> transport = make_ucx_transport(layout, options);
    transport->connect(swap_addresses(rank, transport->address()));
    return transport;
  }

  SharedMemory memory_ = SharedMemory::create(sizeof(Board));
  Board* board_ = new (memory_.data()) Board{};
  int meetings_ = 0;
};

}  // namespace lockstep::test
