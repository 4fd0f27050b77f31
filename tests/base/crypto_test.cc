#include "base/crypto.h"

#include <gtest/gtest.h>

namespace lockstep {
namespace {

// The expected values are those of FIPS 180-2, appendix B.1, and of RFC 4231, case 2.
TEST(Crypto, GivesThePublishedDigests) {
  Digest hash(Digest::Algorithm::kSha256);
  hash.update("a");
  hash.update("bc");
  EXPECT_EQ(to_hex(hash.finish()),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(to_hex(hmac_sha256("Jefe", "what do ya want for nothing?")),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
}

TEST(Crypto, OnlyEqualSecretsAreTheSame) {
  const std::string secret = random_bytes(16);
  EXPECT_TRUE(same_secret(secret, std::string(secret)));
  for (const std::string& other : {random_bytes(16), secret + '\0', secret.substr(1)}) {
    EXPECT_FALSE(same_secret(secret, other));
  }
}

}  // namespace
}  // namespace lockstep
