#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "api/routed_cell.h"
#include "base/log.h"
#include "router/address.h"
#include "router/messages.h"
#include "router/policy.h"
#include "router/prefix_memory.h"

namespace lockstep::router {

// What a router knows of its cells: which may be used, and which suits a request. It has no clock,
// thread or socket.
//
// The first listed worker or decode cell that answers is the reference. It gives the router its
// model, for good, and every other cell must match it.
//
// A cell is known by its index, which stays until it is removed and may then go to another.
class CellPool {
 public:
  enum class LinkState : uint8_t {
    kUntried,
    kUnreachable,
    kRefused,
    kUnchecked,
    kLinked,
    kRemoved
  };

  struct Cell {
    CellAddress address;
    LinkState link_state = LinkState::kUntried;
    std::string problem = "it has not answered yet";
    CellIdentity identity;
    std::string tokenizer;
    Report report;
    bool full = false;              // It has turned a request away since its last report.
    std::optional<double> leaving;  // For how many seconds it has been draining, to be removed.
    PrefixMemory prefixes;
    int64_t open = 0;
    int64_t routed = 0;
    int64_t moved = 0;
    int64_t last_choice = 0;

    bool listed() const { return link_state != LinkState::kRemoved; }
    bool takes_requests() const { return is(CellState::kReady) && !leaving; }
    bool serves() const { return address.role != CellRole::kPrefill; }
    bool is(CellState state) const {
      return link_state == LinkState::kLinked && report.status.state == state;
    }
    std::string bootstrap_address() const {
      return Endpoint{address.endpoint.host, identity.bootstrap_port}.text();
    }
    int64_t load() const { return open + report.other_requests; }
    bool fits(int64_t tokens) const { return tokens <= report.limits.max_length(); }
  };

  using Say = std::function<void(log::Level, const std::string&)>;

  CellPool(const std::vector<CellAddress>& addresses, const Policy& policy, Say say);

  int size() const { return static_cast<int>(cells_.size()); }
  Cell& operator[](int cell) { return cells_.at(cell); }
  const Cell& operator[](int cell) const { return cells_.at(cell); }
  // Its index when it was chosen.
  std::optional<int> reference() const { return reference_; }

  std::optional<int> find(const Endpoint& endpoint) const;
  // Returns why not, or nothing once the cell is listed.
  std::string add(const CellAddress& address);
  void drain(int cell);   // It gets no more requests.
  void remove(int cell);  // It has none.

  void pass_time(double seconds, double unix_time);
  void on_link(int cell, const CellDescription& description);
  void on_report(int cell, Report report);
  // `link_state` is kUnreachable or kRefused.
  void on_loss(int cell, LinkState link_state, const std::string& problem);
  // Admits or refuses the cells that have just been linked, and returns those that it has refused.
  std::vector<int> check_new_links();

  // Among the ready cells that serve, or else among the prefill cells, those with room for
  // `tokens`.
  std::optional<int> choose(bool serving, int64_t tokens, std::span<const uint64_t> prefixes);
  // The least loaded other prefill cell that could take the prompt if `chosen` fails it.
  std::optional<int> spare_for(int chosen, int64_t tokens) const;
  void forget_prefixes();

  CellState state() const;
  // What every ready cell that serves can take; with none, what the last ones could.
  const RequestLimits& limits() const { return limits_; }
  // Its load leaves out the numbers of requests.
  CellStatus status() const;
  std::vector<RoutedCell> cells() const;
  std::string problems() const;  // Why no cell can serve.

 private:
  std::vector<int> able_cells(bool serving, int64_t tokens) const;
  void choose_reference();
  std::optional<std::string> objection(const Cell& cell) const;
  void review();
  void resolve_incidents(const Cell& cell);
  void open_incident(int cell, std::string kind, std::string message, std::string advice);

  Policy policy_;
  Say say_;
  std::vector<Cell> cells_;
  std::optional<int> reference_;
  std::string reference_url_;
  CellIdentity wanted_;  // The reference's, as are the next two.
  std::string wanted_tokenizer_;
  RequestLimits limits_;
  bool has_served_ = false;
  double outage_ = 0;
  double unix_time_ = 0;
  int64_t choices_ = 0;
  LoadStatus totals_;                                       // They outlive a cell.
  std::deque<std::pair<std::string, Incident>> incidents_;  // With the URL of the cell.
  int64_t incidents_total_ = 0;
};

}  // namespace lockstep::router
