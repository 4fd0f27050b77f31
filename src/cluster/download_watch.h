#pragma once

#include <map>
#include <string>
#include <vector>

#include "control/node_messages.h"

namespace lockstep {

// Follows the downloads of other nodes, which cannot join until those have ended. It has no clock:
// `now` is in seconds, from any start.
class DownloadWatch {
 public:
  void on_status(int node, const std::string& host, const DownloadStatus& status, double now);
  void on_join(int node) { downloads_.erase(node); }

  // The log lines that are due: each download's progress, and a node that has stopped reporting.
  std::vector<LogLine> take_notices(double now);
  // When any download last moved, or 0. A wait for the nodes counts from then.
  double last_progress() const { return last_progress_; }

 private:
  struct Download {
    std::string host;
    DownloadStatus status;
    double heard = 0;
    double next_notice = 0;
  };

  std::map<int, Download> downloads_;  // By node.
  double last_progress_ = 0;
};

}  // namespace lockstep
