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
    membership.spec.page_server_address = bound.host;
    acceptor_.set_listeners(std::move(listeners));
    log::info("waiting for decode cells on {}", bound.text());
  }

  void receive(double seconds_passed) override {
    for (AcceptedConnection& connection : acceptor_.poll()) greet(connection);
    decode_cells_.remove_if([&](DecodeCell& decode_cell) {
      try {
        serve(decode_cell, seconds_passed);
        return false;
      } catch (const Error& error) {
        hang_up(decode_cell, error);
        return true;
      }
    });
  }

  void send() override {
    Scheduler* scheduler = coordinator_.scheduler_of(coordinator_.epoch());
    if (scheduler == nullptr) return;
    for (KvReply& reply : scheduler->take_kv_replies()) {
      const auto found = holders_.find(reply.lease_id);
      if (found == holders_.end()) continue;
      const auto [decode_cell, theirs] = found->second;
      if (auto* offer = std::get_if<PageOffer>(&reply.body)) {
        offer->ticket.signature = offer->ticket.signature_under(ticket_key_, decode_cell->epoch);
      } else {
        forget(*decode_cell, theirs);
      }
      reply.lease_id = theirs;
      tell(*decode_cell, std::move(reply));
    }
  }

  void add_interests(std::vector<pollfd>& interests) const override {
    acceptor_.add_interests(interests);
    for (const DecodeCell& decode_cell : decode_cells_)
      interests.push_back(decode_cell.channel.interest());
  }

 private:
  struct DecodeCell {
    Channel channel;
    LinkHeartbeat liveness;
    std::string host;
    uint32_t epoch = 0;  // Of this cell.
    // Each decode cell numbers its own leases, so the scheduler is given others.
    std::unordered_map<LeaseId, LeaseId> own_lease_ids;
  };

  static void tell(DecodeCell& decode_cell, const ToDecode& message) {
    decode_cell.channel.send(wire::encode(message));
  }

  void greet(AcceptedConnection& connection) {
    DecodeCell decode_cell{std::move(connection.channel), LinkHeartbeat(timeout_), "",
                           coordinator_.epoch()};
    try {
      const auto hello = wire::decode<Hello>(connection.hello);
      if (hello.build != membership_.build) {
        fail_input("the build of lockstep is {} on the prefill cell and {} on the decode cell",
                   membership_.build, hello.build);
      }
      coordinator_.check_serving(decode_cell.epoch);
      if (decode_cells_.size() == kMostDecodeCells) {
        fail(ErrorKind::kPeer, "the prefill cell has {} decode cells already", kMostDecodeCells);
      }
      decode_cell.host = hello.host;
    } catch (const Error& error) {
      tell(decode_cell, Shutdown{Fault{error.kind(), error.what()}});
      return log::debug("refused a decode cell: {}", error.what());
    }
    decode_cell.channel.set_message_limit(kMostRequestBytes);
    // The decode cell may have dialled a Kubernetes Service, which forwards only this port.
    const std::string own = local_address(decode_cell.channel.fd());
    tell(decode_cell, PrefillCellInfo{membership_.identity,
                                      coordinator_.page_sources(is_loopback(own) ? "" : own)});
    log::info("a decode cell on {} has connected", decode_cell.host);
    decode_cells_.push_back(std::move(decode_cell));
  }

  // Throws to end the connection.
  void serve(DecodeCell& decode_cell, double seconds) {
    coordinator_.check_serving(decode_cell.epoch);
    while (const std::optional<std::string> message = decode_cell.channel.receive()) {
      decode_cell.liveness.on_heard();
      auto decoded = wire::decode<ToPrefill>(*message);
      if (auto* request = std::get_if<KvRequest>(&decoded)) {
        on_kv_request(decode_cell, std::move(*request));
      }
    }
    if (decode_cell.channel.closed()) fail(ErrorKind::kPeer, "it closed its connection");
    decode_cell.liveness.pass_time(seconds);
    if (decode_cell.liveness.take_turn_to_ping()) tell(decode_cell, Ping{});
  }

  void on_kv_request(DecodeCell& decode_cell, KvRequest kv_request) {
    const LeaseId theirs = kv_request.lease_id;
    if (const auto* ask = std::get_if<OpenLease>(&kv_request.body)) {
      try {
        coordinator_.check_export(*ask);
      } catch (const Error& error) {
        return tell(decode_cell, KvReply{theirs, LeaseRevoked{error.what()}});
      }
      const LeaseId ours{next_lease_id_++};
      if (!decode_cell.own_lease_ids.emplace(theirs, ours).second) {
        fail(ErrorKind::kPeer, "it used a lease id twice");
      }
      holders_[ours] = {&decode_cell, theirs};
    }
    // The lease may have been revoked while this was on its way.
    const auto found = decode_cell.own_lease_ids.find(theirs);
    if (found == decode_cell.own_lease_ids.end()) return;
    kv_request.lease_id = found->second;
    if (std::holds_alternative<ReleaseLease>(kv_request.body)) forget(decode_cell, theirs);
    coordinator_.scheduler_of(decode_cell.epoch)->on_kv_request(std::move(kv_request));
  }

  void forget(DecodeCell& decode_cell, LeaseId theirs) {
    holders_.erase(decode_cell.own_lease_ids.at(theirs));
    decode_cell.own_lease_ids.erase(theirs);
  }

  void hang_up(DecodeCell& decode_cell, const Error& why) {
    tell(decode_cell, Shutdown{Fault{why.kind(), why.what()}});
    log::write(decode_cell.own_lease_ids.empty() ? log::Level::kInfo : log::Level::kWarning,
               fmt::format("parted from the decode cell on {}, with {} transfer(s) open: {}",
                           decode_cell.host, decode_cell.own_lease_ids.size(), why.what()));
    Scheduler* scheduler = coordinator_.scheduler_of(decode_cell.epoch);
    for (const auto& [theirs, ours] : decode_cell.own_lease_ids) {
      holders_.erase(ours);
      if (scheduler != nullptr) scheduler->on_kv_request({ours, ReleaseLease{why.what()}});
    }
  }

  double timeout_;
  std::string ticket_key_;
  const Membership& membership_;
  Coordinator& coordinator_;
  Acceptor acceptor_;
  std::list<DecodeCell> decode_cells_;
  std::unordered_map<LeaseId, std::pair<DecodeCell*, LeaseId>> holders_;  // By our own id.
  int64_t next_lease_id_ = 0;
};

}  // namespace

std::unique_ptr<TransferLinks> open_prefill_links(const CellSpec& cell, Membership& membership,
                                                  Coordinator& coordinator) {
  return std::make_unique<PrefillLinks>(cell, membership, coordinator);
}

}  // namespace lockstep
