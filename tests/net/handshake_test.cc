#include "net/handshake.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "support/errors.h"

namespace lockstep {
namespace {

using enum SecretKind;
using test::fails_with;

// One connection, up to the listener's verdict.
struct Attempt {
  Attempt(const Credentials& dialers, const Credentials& listeners)
      : dialer(LinkKind::kNode, dialers, "hello"),
        response(dialer.on_message(listener.challenge()).value()),
        outcome(listener.judge(response, listeners)) {}

  std::optional<SecretKind> finish() {
    dialer.on_message(outcome.verdict);
    return dialer.proven();
  }

  ListenerHandshake listener{LinkKind::kNode};
  DialerHandshake dialer;
  std::string response;
  ListenerHandshake::Outcome outcome;
};

Credentials token(const char* text = "open sesame") {
  return {.join_token = text};
}

TEST(Handshake, BothEndsProveTheStrongestSecretThatTheyShare) {
  const Credentials all{"client", "admin", "token"};
  const std::vector<std::pair<Credentials, SecretKind>> cases = {
      {{}, kNone}, {{"client"}, kApiKey}, {{"client", "admin"}, kAdminKey}, {all, kJoinToken}};
  for (const auto& [credentials, strongest] : cases) {
    Attempt attempt(credentials, credentials);
    EXPECT_EQ(attempt.outcome.proven, strongest);
    EXPECT_EQ(attempt.outcome.hello, "hello");
    EXPECT_EQ(attempt.finish(), strongest);
  }
  EXPECT_EQ(Attempt(token("token"), all).finish(), kJoinToken);
}

TEST(Handshake, AMissingWrongOrWeakerSecretIsRefusedByName) {
  const Credentials listeners{"client", "admin"};
  for (const Credentials& dialers : std::vector<Credentials>{{}, {"client"}, {"admin", "client"}}) {
    Attempt attempt(dialers, listeners);
    EXPECT_FALSE(attempt.outcome.proven);
    EXPECT_EQ(attempt.outcome.hello, "");
    EXPECT_TRUE(fails_with([&] { attempt.finish(); }, {"only holders of its --admin-api-key"}));
  }
}

TEST(Handshake, ADialerRefusesAListenerThatLacksItsSecret) {
  for (const Credentials& listeners : std::vector<Credentials>{{}, {"client"}}) {
    Attempt attempt({"client", "", "token"}, listeners);
    EXPECT_TRUE(fails_with([&] { attempt.finish(); }, {"does not hold the LOCKSTEP_JOIN_TOKEN"}));
  }
  EXPECT_EQ(Attempt({.api_key = "client", .weakest_accepted = kNone}, {}).finish(), kNone);
}

TEST(Handshake, NoSecretTravelsAndARefusalHoldsNothingToTestGuessesAgainst) {
  const Attempt good(token(), token());
  const std::string sent = good.listener.challenge() + good.response + good.outcome.verdict;
  EXPECT_EQ(sent.find("sesame"), std::string::npos);
  EXPECT_EQ(Attempt({}, token()).outcome.verdict, Attempt({}, token("other")).outcome.verdict);
}

TEST(Handshake, NeitherProofCanBeReplayed) {
  const Attempt recorded(token(), token());
  Attempt later(token(), token());
  EXPECT_FALSE(later.listener.judge(recorded.response, token()).proven);
  DialerHandshake dialer(LinkKind::kNode, token(), "hello");
  dialer.on_message(recorded.listener.challenge());
  EXPECT_TRUE(fails_with([&] { dialer.on_message(recorded.outcome.verdict); }, {"does not hold"}));
}

TEST(Handshake, ADialersProofCannotBeReflectedAsTheListeners) {
  constexpr size_t kProofBytes = 32;
  Attempt attempt(token(), token());
  // The response ends with the proof of the token and the lengths of two empty proofs.
  const std::string own = attempt.response.substr(attempt.response.size() - 8 - kProofBytes);
  std::string& verdict = attempt.outcome.verdict;
  verdict.replace(verdict.size() - kProofBytes, kProofBytes, own, 0, kProofBytes);
  EXPECT_TRUE(fails_with([&] { attempt.finish(); }, {"does not hold"}));
}

TEST(Handshake, AProofForOneKindOfLinkOpensNoOther) {
  constexpr size_t kPlaceOfKind = 12;  // After the magic and the version.
  const ListenerHandshake leader(LinkKind::kNode);
  DialerHandshake router(LinkKind::kRouter, token(), "");
  std::string challenge = leader.challenge();
  EXPECT_TRUE(fails_with([&] { router.on_message(challenge); }, {"for something else"}));
  challenge[kPlaceOfKind] = static_cast<char>(LinkKind::kRouter);
  EXPECT_FALSE(leader.judge(router.on_message(challenge).value(), token()).proven);
}

TEST(Handshake, TheHelloCannotBeChangedOnItsWay) {
  Attempt attempt(token(), token());
  attempt.response[attempt.response.find("hello")] = 'j';
  EXPECT_FALSE(attempt.listener.judge(attempt.response, token()).proven);
}

TEST(Handshake, AnotherVersionIsNamed) {
  DialerHandshake dialer(LinkKind::kNode, {}, "");
  const std::string earlier = std::string("lockstep\x10\0\0\0", 12) + std::string(16, 'n');
  EXPECT_TRUE(fails_with([&] { dialer.on_message(earlier); }, {"another build"}));
}

}  // namespace
}  // namespace lockstep
