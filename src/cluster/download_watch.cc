#include "cluster/download_watch.h"

#include <fmt/core.h>

#include "base/units.h"

namespace lockstep {

void DownloadWatch::on_status(int node, const std::string& host, const DownloadStatus& status,
                              double now) {
  const auto [entry, is_new] = downloads_.try_emplace(node);
  Download& download = entry->second;
  if (is_new || status.done != download.status.done) last_progress_ = now;
  download = {host, status, now, download.next_notice};
  if (status.ended) downloads_.erase(entry);
}

std::vector<LogLine> DownloadWatch::take_notices(double now) {
  constexpr double kSecondsOfSilence = 10;
  constexpr double kSecondsBetweenLines = 10;
  std::vector<LogLine> notices;
  for (auto entry = downloads_.begin(); entry != downloads_.end();) {
    Download& download = entry->second;
    const bool silent = now - download.heard > kSecondsOfSilence;
    if (silent || now >= download.next_notice) {
      download.next_notice = now + kSecondsBetweenLines;
      const std::string who = fmt::format("node {} ({})", entry->first, download.host);
      const std::string amount = fmt::format("{} of {}", format_bytes(download.status.done),
                                             format_bytes(download.status.total));
      notices.push_back(
          silent ? LogLine{log::Level::kError,
                           fmt::format("{} has been silent for {:g} s, with {} of the model "
                                       "downloaded: see its log, and start it again to resume",
                                       who, kSecondsOfSilence, amount)}
                 : LogLine{log::Level::kInfo,
                           fmt::format("{} is downloading the model: {}", who, amount)});
    }
    entry = silent ? downloads_.erase(entry) : std::next(entry);
  }
  return notices;
}

}  // namespace lockstep
