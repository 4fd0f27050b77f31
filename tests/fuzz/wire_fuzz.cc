// The first byte picks a kind of control message, and the rest is its encoding; or it picks the
// framing or one end of the handshake, and the rest is what arrives there.
#include <sys/socket.h>

#include <array>

#include "base/channel.h"
#include "control/transfer_messages.h"
#include "fuzz/fuzz.h"
#include "net/handshake.h"

namespace lockstep::test {
namespace {

template <class Message>
void decode(std::string_view bytes) {
  std::string again;
  try {
    again = wire::encode(wire::decode<Message>(bytes));
  } catch (const Error& error) {
    LOCKSTEP_CHECK(error.kind() == ErrorKind::kPeer);
    return;
  }
  // Only a truth value has several spellings, and all are of one length.
  LOCKSTEP_CHECK(again.size() == bytes.size());
  LOCKSTEP_CHECK(wire::encode(wire::decode<Message>(again)) == again);
}

void unframe(std::string_view bytes) {
  constexpr uint32_t kLimit = 64;
  std::array<int, 2> ends{};
  LOCKSTEP_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  const UniqueFd sender(ends[0]);
  Channel channel{UniqueFd(ends[1])};
  channel.set_message_limit(kLimit);
  std::string framed;
  // In small pieces, so that frames are cut everywhere.
  for (size_t sent = 0; sent < bytes.size() && !channel.closed(); sent += 7) {
    write_all(sender.get(), bytes.substr(sent, 7), "the socket");
    while (const std::optional<std::string> message = channel.receive()) {
      LOCKSTEP_CHECK(message->size() <= kLimit);
      framed += wire::encode(*message);
    }
  }
  LOCKSTEP_CHECK(bytes.starts_with(framed));
  LOCKSTEP_CHECK(channel.closed() || bytes.size() - framed.size() < sizeof(kLimit) + kLimit);
}

// A peer without the secret sends a sound message of its own, with `changes` XORed onto it.
void handshake(std::string_view changes) {
  const Credentials credentials{"client", "admin", "token"};
  const size_t target = take_choice(changes, 3);
  const auto sent = [&](size_t message, std::string bytes) {
    return message == target ? altered(std::move(bytes), changes) : bytes;
  };
  const ListenerHandshake listener(LinkKind::kNode);
  const Credentials guess{"client", "admin", "guess", SecretKind::kNone};
  const bool dialer_is_honest = target != 1;
  DialerHandshake dialer(LinkKind::kNode, dialer_is_honest ? credentials : guess, "hello");
  try {
    const std::string response = dialer.on_message(sent(0, listener.challenge())).value();
    const auto outcome = listener.judge(sent(1, response), dialer_is_honest ? guess : credentials);
    LOCKSTEP_CHECK(dialer_is_honest || !outcome.proven);
    dialer.on_message(sent(2, outcome.verdict));
  } catch (const Error& error) {
    LOCKSTEP_CHECK(error.kind() != ErrorKind::kSystem);
  }
  LOCKSTEP_CHECK(!dialer.proven());
}

}  // namespace

void fuzz_wire(std::string_view input) {
  constexpr std::array kTargets = {handshake,          decode<Hello>,
                                   decode<Join>,       decode<NodeCommand>,
                                   decode<NodeReport>, decode<RankCommand>,
                                   decode<RankReport>, decode<ToPrefill>,
                                   decode<ToDecode>,   unframe};
  const size_t choice = take_choice(input, kTargets.size());
  kTargets.at(choice)(input);
}

}  // namespace lockstep::test
