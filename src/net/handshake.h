#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// The mutual handshake that begins every connection between two lockstep processes:
//
//   listener  challenge: the kind of link, a nonce
//   dialer    response:  a nonce, its hello, a proof for each secret that it holds
//   listener  verdict:   the strongest secret that both hold, and its own proof; or a refusal
//
// A proof is an HMAC-SHA256, keyed by the secret, of the sender's side, the kind of link, both
// nonces and the hello. So no secret travels, and a proof is useless on another connection, in the
// other direction or on another kind of link. The listener proves nothing to a dialer that has
// failed, which leaves a caller nothing to test guesses against. Later messages are neither signed
// nor encrypted.
//
// The two classes only turn messages into messages. Acceptor and Dialer run them over TCP.
namespace lockstep {

enum class LinkKind : uint8_t {
  kNode,        // From a node to its leader.
  kDecodeCell,  // From a decode cell's leader to a prefill cell's.
  kPages,       // From a decode rank to a prefill rank.
  kRouter,      // From a router to a cell.
  kDoctor,      // From a node to node 0, in lockstep doctor.
  kDoctorEcho,  // Between any two of those nodes.
};

// Weakest first. Clients hold the API key too; only the operator holds the last two.
enum class SecretKind : uint8_t { kNone, kApiKey, kAdminKey, kJoinToken };

// As in "--api-key".
const char* name_of(SecretKind kind);

// The secrets that a process holds. Any may be empty.
struct Credentials {
  std::string api_key;
  std::string admin_key;
  std::string join_token;
  // The weakest secret that will do for a peer. By default it is the strongest held here.
  std::optional<SecretKind> weakest_accepted;

  std::string_view secret(SecretKind kind) const;
  SecretKind required() const;
};

// No message of a handshake is longer, its hello included.
inline constexpr uint32_t kMostHandshakeBytes = 4096;

class ListenerHandshake {
 public:
  struct Outcome {
    std::string verdict;               // To send, in either case.
    std::optional<SecretKind> proven;  // None if the dialer is refused.
    std::string hello;
  };

  explicit ListenerHandshake(LinkKind kind);

  std::string challenge() const;
  // Throws a peer error if the response is malformed.
  Outcome judge(std::string_view response, const Credentials& credentials) const;

 private:
  LinkKind kind_;
  std::string nonce_;
};

// Its methods throw a peer error if the other end is no listener for this kind of link. They throw
// an input error, with the remedy, if it is one and the two can never work together.
class DialerHandshake {
 public:
  // `hello` is for the owner of the listener, and reaches it only if this end is accepted.
  DialerHandshake(LinkKind kind, Credentials credentials, std::string hello);

  // Takes the listener's next message, and returns the answer to send, if there is one.
  std::optional<std::string> on_message(std::string_view message);
  // The secret that both ends have proved, once the handshake has succeeded.
  std::optional<SecretKind> proven() const { return proven_; }

 private:
  std::string respond(std::string_view challenge);
  SecretKind verify(std::string_view verdict) const;

  LinkKind kind_;
  Credentials credentials_;
  std::string hello_;
  std::string nonce_;
  std::optional<std::string> listeners_nonce_;
  std::optional<SecretKind> proven_;
};

}  // namespace lockstep
