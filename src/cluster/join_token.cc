#include "cluster/join_token.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <sys/random.h>

#include "base/error.h"
#include "base/wire.h"

namespace lockstep {

std::string make_nonce() {
  std::string nonce(16, '\0');
  if (getrandom(nonce.data(), nonce.size(), 0) != std::ssize(nonce)) {
    fail_errno("cannot get random bytes");
  }
  return nonce;
}

std::string JoinProof::by(Role role) const {
  if (token.empty()) return {};
  const std::string text = wire::encode(role) + wire::encode(std::string(leader_nonce)) +
                           wire::encode(std::string(follower_nonce));
  std::string proof(EVP_MAX_MD_SIZE, '\0');
  unsigned size = 0;
  if (HMAC(EVP_sha256(), token.data(), static_cast<int>(token.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(),
           reinterpret_cast<unsigned char*>(proof.data()), &size) == nullptr) {
    fail(ErrorKind::kSystem, "OpenSSL cannot compute an HMAC for {}", kJoinTokenVariable);
  }
  proof.resize(size);
  return proof;
}

bool JoinProof::accepts(std::string_view proof, Role role) const {
  const std::string wanted = by(role);
  return token.empty() || (proof.size() == wanted.size() &&
                           CRYPTO_memcmp(proof.data(), wanted.data(), wanted.size()) == 0);
}

}  // namespace lockstep
