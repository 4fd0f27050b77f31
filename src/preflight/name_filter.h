#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep::preflight {

// A value of NCCL_SOCKET_IFNAME or NCCL_IB_HCA: a list of "prefix[:port]", with "^" in front to
// exclude them, and then "=" to match whole names. An empty list selects everything.
struct NameFilter {
  static constexpr int kAnyPort = -1;

  struct Entry {
    std::string name;
    int port = kAnyPort;
  };

  explicit NameFilter(std::string_view text);

  bool matches(const Entry& entry, std::string_view name, int port) const;
  bool selects(std::string_view name, int port = kAnyPort) const;

  bool excludes = false;
  bool exact = false;
  std::vector<Entry> entries;
};

}  // namespace lockstep::preflight
