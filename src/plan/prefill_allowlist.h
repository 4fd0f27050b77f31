#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace lockstep {

// The prefill cells that a decode cell may connect to, each as the HOST:PORT of its bootstrap port.
// A request can only choose among them: see Request::kv_source. Any thread may call any method.
//
// They are those that the operator has listed, and those of every router that has proved a secret
// that clients lack. If the cell has no such secret, a router cannot be told from a stranger. Then
// only the router that has been linked longest counts, and none does if the operator has a list.
class PrefillAllowlist {
 public:
  explicit PrefillAllowlist(std::vector<std::string> configured = {})
      : configured_(std::move(configured)) {}

  // Returns an id for the other two.
  int64_t add_router(bool trusted);
  void set_cells_of(int64_t router, std::vector<std::string> addresses);
  void remove_router(int64_t router);

  // Throws a peer error, with the remedy, unless the address is allowed.
  void check(const std::string& address) const;
  // The one that follows `address` in the operator's list; empty unless that has it and another.
  std::string spare_for(const std::string& address) const;

 private:
  struct RouterList {
    bool trusted = false;
    std::vector<std::string> addresses;
  };

  std::vector<std::string> configured_;
  mutable std::mutex mutex_;               // Guards the next two.
  std::map<int64_t, RouterList> routers_;  // Oldest first.
  int64_t next_router_ = 0;
};

}  // namespace lockstep
