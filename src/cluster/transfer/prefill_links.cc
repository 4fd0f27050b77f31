#include <list>
#include <unordered_map>

#include "cluster/join_token.h"
#include "cluster/node.h"
#include "cluster/transfer/liveness.h"
#include "cluster/transfer/transfer_links.h"
#include "control/transfer_messages.h"

namespace lockstep {
namespace {

constexpr uint32_t kMostGreetingBytes = 1 << 10;
constexpr size_t kMostUngreeted = 256;

class PrefillLinks final : public TransferLinks {
 public:
  PrefillLinks(const CellSpec& cell, Membership& membership, Coordinator& coordinator)
      : timeout_(cell.policy.transfer),
        membership_(membership),
        coordinator_(coordinator),
        listener_(
            listen_on(membership.bootstrap, "decode cells", "--disaggregation-bootstrap-port")) {
    const Endpoint bound{local_address(listener_.get()), local_port(listener_.get())};
    membership.identity.bootstrap_port = bound.port;
    // A name is served on both families, which UCX cannot do.
    const bool named = bound.host == "::" && membership.bootstrap.host != "::";
    membership.spec.lending_address = named ? "0.0.0.0" : bound.host;
    log::info("waiting for decode cells on {}", bound.text());
    if (membership.token.empty() && !is_loopback(bound.host)) {
      log::warning(
          "anyone who can reach port {} may read this cell's KV: set {} to the same "
          "secret for every cell",
          bound.port, kJoinTokenVariable);
    }
  }

  void receive(double seconds_passed) override {
    accept_callers();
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
      if (!std::holds_alternative<Offer>(answer.body)) forget(*caller, theirs);
      answer.ticket = theirs;
      tell(*caller, std::move(answer));
    }
  }

  void add_interests(std::vector<pollfd>& interests) const override {
    interests.push_back({.fd = listener_.get(), .events = POLLIN});
    for (const Caller& caller : callers_) interests.push_back(caller.channel.interest());
  }

 private:
  struct Caller {
    Channel channel;
    Liveness liveness;
    std::string nonce = make_nonce();
    std::string host;
    uint32_t epoch = 0;  // Ours, once it has been given the terms.
    // Each decode cell numbers its own tickets, so the scheduler is given others.
    std::unordered_map<Ticket, Ticket> own_tickets;
  };

  static void tell(Caller& caller, const ToDecode& message) {
    caller.channel.send(wire::encode(message));
  }

  void accept_callers() {
    // A flood must not keep the leader from the rest of its turn.
    for (size_t count = 0; count < kMostUngreeted / 4; ++count) {
      UniqueFd socket = accept_from(listener_);
      if (!socket.valid()) return;
      if (std::ranges::count(callers_, 0U, &Caller::epoch) == kMostUngreeted) {
        callers_.erase(std::ranges::find(callers_, 0U, &Caller::epoch));
      }
      Caller& caller =
          callers_.emplace_back(Caller{Channel(std::move(socket)), Liveness(timeout_)});
      caller.channel.set_message_limit(kMostGreetingBytes);
      caller.channel.send(wire::encode(Challenge{.nonce = caller.nonce}));
    }
  }

  // Throws to end the connection.
  void serve(Caller& caller, double seconds) {
    if (caller.epoch != 0) coordinator_.check_serving(caller.epoch);
    while (const std::optional<std::string> message = caller.channel.receive()) {
      caller.liveness.on_heard();
      if (caller.epoch == 0) {
        greet(caller, wire::decode<Hello>(*message));
        continue;
      }
      auto decoded = wire::decode<ToPrefill>(*message);
      if (auto* kv_request = std::get_if<KvRequest>(&decoded))
        on_kv_request(caller, std::move(*kv_request));
    }
    if (caller.channel.closed()) fail(ErrorKind::kPeer, "it closed its connection");
    caller.liveness.pass_time(seconds);
    if (caller.epoch != 0 && caller.liveness.take_turn_to_ping()) tell(caller, Ping{});
  }

  void greet(Caller& caller, const Hello& hello) {
    const JoinProof proof{membership_.token, caller.nonce, hello.nonce};
    if (hello.magic != kJoinMagic) fail(ErrorKind::kPeer, "this is a bootstrap port of lockstep");
    if (!proof.accepts(hello.proof, JoinProof::Role::kDecodeCell)) {
      fail_input("the decode cell's {} is missing or different", kJoinTokenVariable);
    }
    if (hello.build != membership_.build) {
      fail_input("the build of lockstep is {} on the prefill cell and {} on the decode cell",
                 membership_.build, hello.build);
    }
    coordinator_.check_serving(coordinator_.epoch());
    caller.host = hello.host;
    caller.epoch = coordinator_.epoch();
    caller.channel.set_message_limit(kMostMessageBytes);
    tell(caller, PrefillCellInfo{proof.by(JoinProof::Role::kPrefillCell), membership_.identity,
                                 coordinator_.page_sources()});
    log::info("a decode cell on {} has connected", caller.host);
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
    if (caller.epoch == 0) return log::debug("refused a decode cell: {}", why.what());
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
  const Membership& membership_;
  Coordinator& coordinator_;
  UniqueFd listener_;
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
