#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "cluster/membership.h"

namespace lockstep {

// The cell will not start, whatever this node downloads, and the other nodes know it. It is no
// Error, so that the download does not take it for a failure of its own.
struct CellRefused : std::runtime_error {
  explicit CellRefused(const Error& cause) : std::runtime_error(cause.what()), kind(cause.kind()) {}

  ErrorKind kind;
};

// Keeps the other nodes informed while this one downloads the model and cannot join yet. On a
// thread of its own, a follower calls the leader once a second, and the leader answers whoever
// calls. A download of under a second goes unreported. On node 0 it holds the leader's port until
// it ends.
class DownloadReporter {
 public:
  DownloadReporter(Membership membership, int nodes);
  ~DownloadReporter() { announce_end(); }

  // In bytes. The first call starts the reports. Both may throw CellRefused.
  void update(int64_t done, int64_t total);
  void finish();

 private:
  void announce_end();
  void call_leader();
  void answer_followers();
  // Returns early if the download ends.
  DownloadStatus status_after(Milliseconds pause);

  const Membership membership_;
  const int nodes_;
  std::mutex mutex_;  // Guards the next two.
  DownloadStatus status_;
  std::exception_ptr failure_;
  std::condition_variable ended_;
  std::jthread thread_;
};

}  // namespace lockstep
