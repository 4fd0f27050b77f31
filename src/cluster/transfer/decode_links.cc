#include <map>
#include <memory>
#include <set>

#include "cluster/node.h"
#include "cluster/transfer/liveness.h"
#include "cluster/transfer/transfer_links.h"
#include "control/transfer_messages.h"
#include "net/dialer.h"

namespace lockstep {
namespace {

constexpr size_t kMostSources = 256;
constexpr double kSecondsBetweenComplaints = 1;

class DecodeLinks final : public TransferLinks {
 public:
  DecodeLinks(const CellSpec& cell, const Membership& membership, Coordinator& coordinator)
      : timeout_(cell.policy.transfer), membership_(membership), coordinator_(coordinator) {}

  void receive(double seconds_passed) override {
    for (auto entry = sources_.begin(); entry != sources_.end();) {
      try {
        serve(entry->second, seconds_passed);
        ++entry;
      } catch (const Error& error) {
        hang_up(entry->second, error);
        entry = sources_.erase(entry);
      }
    }
  }

  void send() override {
    Scheduler* scheduler = coordinator_.scheduler_of(coordinator_.epoch());
    if (scheduler == nullptr) return;
    for (auto& [address, kv_request] : scheduler->take_kv_requests()) {
      const LeaseId lease_id = kv_request.lease_id;
      try {
        forward(address, std::move(kv_request));
      } catch (const Error& error) {
        warn(address, error.what());
        scheduler->on_kv_reply({}, {lease_id, LeaseRevoked{error.what()}});
      }
    }
  }

  void add_interests(std::vector<pollfd>& interests) const override {
    for (const auto& [address, source] : sources_) {
      interests.push_back(source.channel ? source.channel->interest() : source.dialer->interest());
    }
  }

 private:
  struct Source {
    std::string address;
    KvSourceId id;
    uint32_t epoch = 0;  // Ours.
    LinkHeartbeat liveness;
    std::unique_ptr<Dialer> dialer;
    std::optional<Channel> channel;  // Once the two cells have been found to fit.
    std::vector<KvRequest> unsent;   // Until then.
    std::set<LeaseId> lease_ids;
  };

  static void tell(Source& source, const ToPrefill& message) {
    source.channel->send(wire::encode(message));
  }

  void forward(const std::string& address, KvRequest kv_request) {
    if (std::holds_alternative<OpenLease>(kv_request.body))
      source_at(address).lease_ids.insert(kv_request.lease_id);
    const auto found = sources_.find(address);
    // Its link may have been lost since.
    if (found == sources_.end() || !found->second.lease_ids.contains(kv_request.lease_id)) return;
    Source& source = found->second;
    if (const auto* release = std::get_if<ReleaseLease>(&kv_request.body)) {
      if (!release->failure.empty()) warn(address, release->failure);
      source.lease_ids.erase(kv_request.lease_id);
    }
    if (source.channel) return tell(source, std::move(kv_request));
    source.unsent.push_back(std::move(kv_request));
  }

  Source& source_at(const std::string& address) {
    membership_.prefill_cells->check(address);
    if (const auto known = sources_.find(address); known != sources_.end()) return known->second;
    if (sources_.size() == kMostSources) {
      fail(ErrorKind::kPeer, "this cell is connected to {} others already", kMostSources);
    }
    const Hello hello{.host = membership_.info.host, .build = membership_.build};
    Source source{address,
                  {next_id_++},
                  coordinator_.epoch(),
                  LinkHeartbeat(timeout_),
                  std::make_unique<Dialer>(DialOptions{.endpoint = Endpoint::parse(address),
                                                       .kind = LinkKind::kDecodeCell,
                                                       .credentials = membership_.credentials,
                                                       .hello = wire::encode(hello),
                                                       .connect_limit = from_seconds(timeout_),
                                                       .limit = from_seconds(timeout_),
                                                       .message_limit = kMostMessageBytes})};
    return sources_.emplace(address, std::move(source)).first->second;
  }

  // Throws to end the connection: an input error if its requests are to fail.
  void serve(Source& source, double seconds) {
    coordinator_.check_serving(source.epoch);
    if (!source.channel) {
      std::optional<DialedConnection> connection = source.dialer->poll();
      if (!connection) return;
      on_connected(source, std::move(*connection));
    }
    while (const std::optional<std::string> message = source.channel->receive()) {
      source.liveness.on_heard();
      ToDecode decoded = decode_unless_shutdown(*message);
      if (auto* reply = std::get_if<KvReply>(&decoded)) on_kv_reply(source, std::move(*reply));
    }
    if (source.channel->closed()) fail(ErrorKind::kPeer, "it closed its connection");
    source.liveness.pass_time(seconds);
    if (source.liveness.take_turn_to_ping()) tell(source, Ping{});
  }

  static ToDecode decode_unless_shutdown(std::string_view bytes) {
    auto message = wire::decode<ToDecode>(bytes);
    if (const auto* last = std::get_if<Shutdown>(&message)) {
      const Fault fault = last->fault.value_or(Fault{});
      fail(fault.kind, "it says: {}", fault.message);
    }
    return message;
  }

  void on_connected(Source& source, DialedConnection connection) {
    ToDecode reply = decode_unless_shutdown(connection.reply);
    if (!std::holds_alternative<PrefillCellInfo>(reply)) {
      fail(ErrorKind::kPeer, "it has not described itself");
    }
    auto& info = std::get<PrefillCellInfo>(reply);
    for (const auto traits : {&CellIdentity::model, &CellIdentity::cache}) {
      if (const auto difference =
              find_difference(info.identity.*traits, "the prefill cell",
                              membership_.identity.*traits, "the decode cell")) {
        fail_input("{}; make them the same", difference->text());
      }
    }
    const std::string reached = peer_address(connection.channel.fd());
    for (std::vector<KvSourceRank>& lane : info.lanes) {
      for (KvSourceRank& rank : lane) {
        if (rank.address.empty()) rank.address = reached;
      }
    }
    coordinator_.tell_ranks(SetKvSource{source.id, std::move(info.lanes)});
    source.channel = std::move(connection.channel);
    for (KvRequest& kv_request : std::exchange(source.unsent, {}))
      tell(source, std::move(kv_request));
    log::info("connected to the prefill cell at {}", source.address);
  }

  void on_kv_reply(Source& source, KvReply reply) {
    if (!source.lease_ids.contains(reply.lease_id)) return;
    if (const auto* revoked = std::get_if<LeaseRevoked>(&reply.body)) {
      warn(source.address, "it says: " + revoked->reason);
    }
    if (!std::holds_alternative<PageOffer>(reply.body)) source.lease_ids.erase(reply.lease_id);
    coordinator_.scheduler_of(source.epoch)->on_kv_reply(source.id, std::move(reply));
  }

  void hang_up(const Source& source, const Error& why) {
    Scheduler* scheduler = coordinator_.scheduler_of(source.epoch);
    if (scheduler == nullptr) return;
    if (source.channel) coordinator_.tell_ranks(SetKvSource{source.id});
    const bool refused = why.kind() == ErrorKind::kInput;
    const std::string text =
        fmt::format("{} the prefill cell at {}: {}", refused ? "cannot work with" : "parted from",
                    source.address, why.what());
    if (refused) {
      log::write(log::Level::kError, text);
    } else if (source.lease_ids.empty()) {
      log::write(log::Level::kInfo, text);
    } else {
      warn(source.address, why.what());
    }
    for (const LeaseId lease_id : source.lease_ids) {
      scheduler->on_kv_reply(source.id, {lease_id, LeaseRevoked{text, refused}});
    }
  }

  void warn(const std::string& address, std::string_view why) {
    if (seconds_since(last_warning_) < kSecondsBetweenComplaints) return;
    last_warning_ = Clock::now();
    log::warning("prompts for the prefill cell at {} go to another, or are computed here: {}",
                 address, why);
  }

  double timeout_;
  const Membership& membership_;
  Coordinator& coordinator_;
  std::map<std::string, Source> sources_;  // By address.
  int64_t next_id_ = 0;
  Clock::time_point last_warning_;
};

}  // namespace

std::unique_ptr<TransferLinks> open_decode_links(const CellSpec& cell, const Membership& membership,
                                                 Coordinator& coordinator) {
  return std::make_unique<DecodeLinks>(cell, membership, coordinator);
}

}  // namespace lockstep
