#pragma once

#include <string>
#include <string_view>

namespace lockstep {

inline constexpr const char* kJoinTokenVariable = "LOCKSTEP_JOIN_TOKEN";

std::string make_nonce();

// Shows that a node holds the token, without revealing it: an HMAC-SHA256 over the node's role and
// both ends' nonces, and so of no use on another connection or in the other direction.
struct JoinProof {
  enum class Role : char { kLeader = 'L', kFollower = 'F', kPrefillCell = 'P', kDecodeCell = 'D' };

  std::string_view token;
  std::string_view leader_nonce;
  std::string_view follower_nonce;

  // Empty without a token.
  std::string by(Role role) const;
  // Always true without a token.
  bool accepts(std::string_view proof, Role role) const;
};

}  // namespace lockstep
