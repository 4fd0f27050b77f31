#include "net/handshake.h"

#include <array>
#include <utility>
#include <vector>

#include "base/crypto.h"
#include "base/error.h"
#include "base/wire.h"

namespace lockstep {
namespace {

// A challenge begins with the magic in every build, and with the version in all but the first.
constexpr uint64_t kHandshakeMagic = 0x70657473'6b636f6cULL;  // "lockstep"
constexpr uint32_t kHandshakeVersion = 1;
constexpr size_t kNonceBytes = 16;
constexpr std::array kSecretKinds = {SecretKind::kJoinToken, SecretKind::kAdminKey,
                                     SecretKind::kApiKey};  // Strongest first.

enum class Side : uint8_t { kDialer, kListener };

struct HandshakeChallenge {
  uint64_t magic = kHandshakeMagic;
  uint32_t version = kHandshakeVersion;
  LinkKind kind = LinkKind::kNode;
  std::string nonce;

  LOCKSTEP_WIRE_FIELDS(magic, version, kind, nonce)
};

struct HandshakeResponse {
  std::string nonce;
  std::string hello;
  std::vector<std::string> proofs;  // In the order of kSecretKinds. Empty for a secret not held.

  LOCKSTEP_WIRE_FIELDS(nonce, hello, proofs)
};

struct HandshakeVerdict {
  bool accepted = false;
  SecretKind secret =
      SecretKind::kNone;  // The one that was proved, or else the one that is needed.
  std::string proof;

  LOCKSTEP_WIRE_FIELDS(accepted, secret, proof)
};

// What both ends have seen of one connection.
struct Transcript {
  LinkKind kind;
  std::string listeners_nonce;
  std::string dialers_nonce;
  std::string hello;

  LOCKSTEP_WIRE_FIELDS(kind, listeners_nonce, dialers_nonce, hello)

  std::string proof(Side side, SecretKind secret, const Credentials& credentials) const {
    const std::string_view key = credentials.secret(secret);
    if (key.empty()) return {};
    return hmac_sha256(key, "lockstep handshake" + wire::encode(side) + wire::encode(secret) +
                                wire::encode(*this));
  }

  bool proves(std::string_view given, Side side, SecretKind secret,
              const Credentials& credentials) const {
    return !given.empty() && same_secret(given, proof(side, secret, credentials));
  }
};

const char* remedy_for(SecretKind secret, LinkKind kind) {
  if (secret == SecretKind::kJoinToken) return "set the same one for both";
  return kind == LinkKind::kRouter && secret == SecretKind::kApiKey
             ? "give the router the cells' key as --worker-api-key"
             : "give both the same key, or the same LOCKSTEP_JOIN_TOKEN";
}

}  // namespace

const char* name_of(SecretKind kind) {
  constexpr std::array kNames = {"secret", "--api-key", "--admin-api-key", "LOCKSTEP_JOIN_TOKEN"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string_view Credentials::secret(SecretKind kind) const {
  if (kind == SecretKind::kJoinToken) return join_token;
  if (kind == SecretKind::kAdminKey) return admin_key;
  if (kind == SecretKind::kApiKey) return api_key;
  return {};
}

SecretKind Credentials::required() const {
  if (weakest_accepted) return *weakest_accepted;
  for (const SecretKind kind : kSecretKinds) {
    if (!secret(kind).empty()) return kind;
  }
  return SecretKind::kNone;
}

ListenerHandshake::ListenerHandshake(LinkKind kind)
    : kind_(kind), nonce_(random_bytes(kNonceBytes)) {}

std::string ListenerHandshake::challenge() const {
  return wire::encode(HandshakeChallenge{.kind = kind_, .nonce = nonce_});
}

ListenerHandshake::Outcome ListenerHandshake::judge(std::string_view response,
                                                    const Credentials& credentials) const {
  auto [nonce, hello, proofs] = wire::decode<HandshakeResponse>(response);
  if (nonce.size() != kNonceBytes || proofs.size() != kSecretKinds.size()) {
    fail(ErrorKind::kPeer, "received a malformed handshake");
  }
  const Transcript transcript{kind_, nonce_, std::move(nonce), hello};
  SecretKind proven = SecretKind::kNone;
  for (size_t i = 0; i < kSecretKinds.size() && proven == SecretKind::kNone; ++i) {
    if (transcript.proves(proofs[i], Side::kDialer, kSecretKinds[i], credentials)) {
      proven = kSecretKinds[i];
    }
  }
  if (proven < credentials.required()) {
    return {.verdict = wire::encode(HandshakeVerdict{false, credentials.required()})};
  }
  const std::string proof = transcript.proof(Side::kListener, proven, credentials);
  return {wire::encode(HandshakeVerdict{true, proven, proof}), proven, std::move(hello)};
}

DialerHandshake::DialerHandshake(LinkKind kind, Credentials credentials, std::string hello)
    : kind_(kind),
      credentials_(std::move(credentials)),
      hello_(std::move(hello)),
      nonce_(random_bytes(kNonceBytes)) {}

std::optional<std::string> DialerHandshake::on_message(std::string_view message) {
  if (!listeners_nonce_) return respond(message);
  proven_ = verify(message);
  return {};
}

std::string DialerHandshake::respond(std::string_view challenge) {
  if (!challenge.starts_with(wire::encode(kHandshakeMagic))) {
    fail(ErrorKind::kPeer, "something else is listening there");
  }
  if (!challenge.substr(sizeof(kHandshakeMagic)).starts_with(wire::encode(kHandshakeVersion))) {
    fail_input("it runs another build of lockstep: install the same one everywhere");
  }
  const auto decoded = wire::decode<HandshakeChallenge>(challenge);
  if (decoded.kind != kind_) fail(ErrorKind::kPeer, "lockstep uses that port for something else");
  listeners_nonce_ = decoded.nonce;
  const Transcript transcript{kind_, decoded.nonce, nonce_, hello_};
  HandshakeResponse response{nonce_, hello_};
  for (const SecretKind secret : kSecretKinds) {
    response.proofs.push_back(transcript.proof(Side::kDialer, secret, credentials_));
  }
  return wire::encode(response);
}

SecretKind DialerHandshake::verify(std::string_view verdict) const {
  const auto [accepted, secret, proof] = wire::decode<HandshakeVerdict>(verdict);
  if (secret > SecretKind::kJoinToken) fail(ErrorKind::kPeer, "received a malformed handshake");
  if (!accepted) {
    fail_input("it admits only holders of its {}, which is missing or different here: {}",
               name_of(secret), remedy_for(secret, kind_));
  }
  const Transcript transcript{kind_, listeners_nonce_.value(), nonce_, hello_};
  const SecretKind proven =
      transcript.proves(proof, Side::kListener, secret, credentials_) ? secret : SecretKind::kNone;
  if (const SecretKind required = credentials_.required(); proven < required) {
    fail_input("it does not hold the {} that is given here: {}", name_of(required),
               remedy_for(required, kind_));
  }
  return proven;
}

}  // namespace lockstep
