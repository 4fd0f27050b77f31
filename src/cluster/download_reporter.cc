#include "cluster/download_reporter.h"

#include <optional>
#include <utility>

#include "cluster/download_watch.h"
#include "cluster/follower.h"
#include "cluster/rendezvous.h"

namespace lockstep {
namespace {

constexpr Milliseconds kReportInterval{1000};
constexpr Milliseconds kCallLimit{3000};

}  // namespace

DownloadReporter::DownloadReporter(Membership membership, int nodes)
    : membership_(std::move(membership)), nodes_(nodes) {}

void DownloadReporter::announce_end() {
  const std::scoped_lock lock(mutex_);
  status_.ended = true;
  ended_.notify_all();
}

void DownloadReporter::update(int64_t done, int64_t total) {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  status_ = {done, total};
  if (nodes_ == 1 || thread_.joinable()) return;
  thread_ = std::jthread([this] {
    try {
      if (status_after(kReportInterval).ended) return;
      membership_.node == 0 ? answer_followers() : call_leader();
    } catch (const Error& error) {
      const std::scoped_lock held(mutex_);
      failure_ = std::make_exception_ptr(CellRefused(error));
    }
  });
}

void DownloadReporter::finish() {
  announce_end();
  if (thread_.joinable()) thread_.join();
  if (failure_) std::rethrow_exception(failure_);
}

DownloadStatus DownloadReporter::status_after(Milliseconds pause) {
  std::unique_lock lock(mutex_);
  ended_.wait_for(lock, pause, [this] { return status_.ended; });
  return status_;
}

void DownloadReporter::call_leader() {
  DownloadStatus status = status_after(Milliseconds(0));
  for (;; status = status_after(kReportInterval)) {
    const Hello hello{.node = membership_.node,
                      .host = membership_.info.host,
                      .build = membership_.build,
                      .download = status};
    std::optional<NodeCommand> answer;
    try {
      answer = wire::decode<NodeCommand>(dial_leader(membership_, hello, kCallLimit).reply);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kInput) throw;
      log::debug("node 0 has not heard of the download: {}", error.what());
    }
    const auto* refusal = answer ? std::get_if<Shutdown>(&*answer) : nullptr;
    if (refusal != nullptr && refusal->fault) {
      throw Error(refusal->fault->kind, refusal->fault->message);
    }
    if (status.ended) return;
  }
}

void DownloadReporter::answer_followers() {
  const Clock::time_point start = Clock::now();
  DownloadWatch watch;
  std::optional<Fault> conflict;
  Rendezvous rendezvous(membership_, {.layout = {.nodes = nodes_}});
  // It stays a little longer, so that the nodes that wait hear of the end.
  for (Clock::time_point active = start; Clock::now() - active < kReportInterval;) {
    const DownloadStatus own = status_after(Milliseconds(0));
    if (!own.ended) active = Clock::now();
    const double now = seconds_since(start);
    rendezvous.set_own_download(own);
    rendezvous.poll({.vacant = [](int /*node*/) { return true; },
                     .on_conflict = [&](const Fault& fault) { conflict = fault; },
                     .on_download =
                         [&](int node, const std::string& host, const DownloadStatus& status) {
                           watch.on_status(node, host, status, now);
                         }});
    if (conflict) {
      rendezvous.turn_away(*conflict);
      throw Error(conflict->kind, conflict->message);
    }
    for (const LogLine& notice : watch.take_notices(now)) log::write(notice.level, notice.text);
    std::vector<pollfd> interests;
    rendezvous.add_interests(interests);
    wait_for(interests, kHeartbeatInterval);
  }
}

}  // namespace lockstep
