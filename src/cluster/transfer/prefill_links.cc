#include <algorithm>
#include <list>
#include <unordered_map>

#include "cluster/transfer/liveness.h"
#include "cluster/transfer/transfer_links.h"
#include "control/transfer_messages.h"
#include "net/acceptor.h"

namespace lockstep {
namespace {

constexpr size_t kMostDecodeCells = 4096;
constexpr uint32_t kMostRequestBytes = 64 << 20;  // A prompt of 16 million tokens.

// The address that the HTTP server has taken for --host.
std::string address_of_host(std::string host) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const std::vector<std::string> own = own_addresses(host);
  if (own.empty()) fail_input("--host is \"{}\", which is no address of this machine", host);
  const auto is_ipv4 = [](const std::string& any) { return any.find(':') == std::string::npos; };
  const auto ipv4 = std::ranges::find_if(own, is_ipv4);
  return ipv4 != own.end() ? *ipv4 : own.front();
}

class PrefillLinks final : public TransferLinks {
 public:
  PrefillLinks(const CellSpec& cell, Membership& membership, Coordinator& coordinator)
      : timeout_(cell.policy.transfer),
        ticket_key_(cell.ticket_key),
        membership_(membership),
        coordinator_(coordinator),
        acceptor_(LinkKind::kDecodeCell, membership.credentials) {
    Endpoint bound{address_of_host(membership.bootstrap.host)};
    std::vector<UniqueFd> listeners = listen_on({bound.host}, membership.bootstrap.port,
                                                "decode cells", "--disaggregation-bootstrap-port");
    bound.port = membership.identity.bootstrap_port = local_port(listeners.front().get());
    membership.spec.lending_address = bound.host;
    acceptor_.set_listeners(std::move(listeners));
    log::info("waiting for decode cells on {}", bound.text());
  }

  void receive(double seconds_passed) override {
    for (AcceptedConnection& connection : acceptor_.poll()) greet(connection);
    callers_.remove_if([&](Caller& caller) {
      try {
        serve(caller, seconds_passed);
        return false;
      } catch (const Error& error) {
        hang_up(caller, error);
        return true;
      }
    });
  }

  void send() override {
    Scheduler* scheduler = coordinator_.scheduler_of(coordinator_.epoch());
    if (scheduler == nullptr) return;
    for (Answer& answer : scheduler->take_answers()) {
      const auto found = borrowers_.find(answer.ticket);
      if (found == borrowers_.end()) continue;
      const auto [caller, theirs] = found->second;
      if (auto* offer = std::get_if<Offer>(&answer.body)) {
        offer->ticket.signature = offer->ticket.signature_under(ticket_key_, caller->epoch);
      } else {
        forget(*caller, theirs);
      }
      answer.ticket = theirs;
      tell(*caller, std::move(answer));
    }
  }

  void add_interests(std::vector<pollfd>& interests) const override {
    acceptor_.add_interests(interests);
    for (const Caller& caller : callers_) interests.push_back(caller.channel.interest());
  }

 private:
  struct Caller {
    Channel channel;
    Liveness liveness;
    std::string host;
    uint32_t epoch = 0;  // Of this cell.
    // Each decode cell numbers its own tickets, so the scheduler is given others.
    std::unordered_map<Ticket, Ticket> own_tickets;
  };

  static void tell(Caller& caller, const ToDecode& message) {
    caller.channel.send(wire::encode(message));
  }

  void greet(AcceptedConnection& connection) {
    Caller caller{std::move(connection.channel), Liveness(timeout_), "", coordinator_.epoch()};
    try {
      const auto hello = wire::decode<Hello>(connection.hello);
      if (hello.build != membership_.build) {
        fail_input("the build of lockstep is {} on the prefill cell and {} on the decode cell",
                   membership_.build, hello.build);
      }
      coordinator_.check_serving(caller.epoch);
      if (callers_.size() == kMostDecodeCells) {
        fail(ErrorKind::kPeer, "the prefill cell has {} decode cells already", kMostDecodeCells);
      }
      caller.host = hello.host;
    } catch (const Error& error) {
      tell(caller, Shutdown{Fault{error.kind(), error.what()}});
      return log::debug("refused a decode cell: {}", error.what());
    }
    caller.channel.set_message_limit(kMostRequestBytes);
    tell(caller, PrefillCellInfo{membership_.identity, coordinator_.page_sources()});
    log::info("a decode cell on {} has connected", caller.host);
    callers_.push_back(std::move(caller));
  }

  // Throws to end the connection.
  void serve(Caller& caller, double seconds) {
    coordinator_.check_serving(caller.epoch);
    while (const std::optional<std::string> message = caller.channel.receive()) {
      caller.liveness.on_heard();
      auto decoded = wire::decode<ToPrefill>(*message);
      if (auto* request = std::get_if<KvRequest>(&decoded)) {
        on_kv_request(caller, std::move(*request));
      }
    }
    if (caller.channel.closed()) fail(ErrorKind::kPeer, "it closed its connection");
    caller.liveness.pass_time(seconds);
    if (caller.liveness.take_turn_to_ping()) tell(caller, Ping{});
  }

  void on_kv_request(Caller& caller, KvRequest kv_request) {
    const Ticket theirs = kv_request.ticket;
    if (const auto* ask = std::get_if<Ask>(&kv_request.body)) {
      try {
        coordinator_.check_loan(*ask);
      } catch (const Error& error) {
        return tell(caller, Answer{theirs, Revoked{error.what()}});
      }
      const Ticket ours{next_ticket_++};
      if (!caller.own_tickets.emplace(theirs, ours).second) {
        fail(ErrorKind::kPeer, "it used a ticket twice");
      }
      borrowers_[ours] = {&caller, theirs};
    }
    // The lease may have been revoked while this was on its way.
    const auto found = caller.own_tickets.find(theirs);
    if (found == caller.own_tickets.end()) return;
    kv_request.ticket = found->second;
    if (std::holds_alternative<Release>(kv_request.body)) forget(caller, theirs);
    coordinator_.scheduler_of(caller.epoch)->on_kv_request(std::move(kv_request));
  }

  void forget(Caller& caller, Ticket theirs) {
    borrowers_.erase(caller.own_tickets.at(theirs));
    caller.own_tickets.erase(theirs);
  }

  void hang_up(Caller& caller, const Error& why) {
    tell(caller, Shutdown{Fault{why.kind(), why.what()}});
    log::write(caller.own_tickets.empty() ? log::Level::kInfo : log::Level::kWarning,
               fmt::format("parted from the decode cell on {}, with {} transfer(s) open: {}",
                           caller.host, caller.own_tickets.size(), why.what()));
    Scheduler* scheduler = coordinator_.scheduler_of(caller.epoch);
    for (const auto& [theirs, ours] : caller.own_tickets) {
      borrowers_.erase(ours);
      if (scheduler != nullptr) scheduler->on_kv_request({ours, Release{why.what()}});
    }
  }

  double timeout_;
  std::string ticket_key_;
  const Membership& membership_;
  Coordinator& coordinator_;
  Acceptor acceptor_;
  std::list<Caller> callers_;
  std::unordered_map<Ticket, std::pair<Caller*, Ticket>> borrowers_;  // By our own ticket.
  int64_t next_ticket_ = 0;
};

}  // namespace

std::unique_ptr<TransferLinks> open_prefill_links(const CellSpec& cell, Membership& membership,
                                                  Coordinator& coordinator) {
  return std::make_unique<PrefillLinks>(cell, membership, coordinator);
}

}  // namespace lockstep
