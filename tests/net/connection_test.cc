// A Dialer and an Acceptor on loopback, driven from one thread.
#include <gtest/gtest.h>

#include "net/acceptor.h"
#include "net/dialer.h"
#include "support/errors.h"

namespace lockstep {
namespace {

class ConnectionTest : public ::testing::Test {
 protected:
  DialOptions options(const char* token, Milliseconds limit = Milliseconds(60'000)) const {
    return {endpoint_, LinkKind::kNode, {.join_token = token}, "ping", limit, limit};
  }

  // The acceptor's owner sends each hello back.
  DialedConnection dial(const char* token) {
    return Dialer(options(token)).wait([this] {
      for (AcceptedConnection& connection : acceptor_.poll()) {
        accepted_.emplace_back(std::move(connection.channel)).send(connection.hello);
      }
      return false;
    });
  }

  std::vector<UniqueFd> listeners_ = listen_on({"127.0.0.1"}, 0);
  Endpoint endpoint_{"127.0.0.1", local_port(listeners_.front().get())};
  Acceptor acceptor_{LinkKind::kNode, {.join_token = "right"}};
  std::vector<Channel> accepted_;
};

TEST_F(ConnectionTest, TheOwnerSeesOnlyHoldersOfTheSecretEvenBehindMuteConnections) {
  acceptor_.set_listeners(std::move(listeners_));
  std::vector<UniqueFd> mute;
  for (int count = 0; count < 300; ++count) {
    mute.push_back(connect_to(endpoint_, Milliseconds(60'000)));
    EXPECT_TRUE(acceptor_.poll().empty());
  }
  EXPECT_TRUE(test::fails_with([&] { dial("wrong"); }, {"LOCKSTEP_JOIN_TOKEN"}));
  EXPECT_EQ(dial("right").reply, "ping");
  EXPECT_EQ(accepted_.size(), 1);
}

TEST_F(ConnectionTest, AListenerThatSendsNoChallengeIsSentNothing) {
  EXPECT_TRUE(test::fails_with([&] { Dialer(options("right", Milliseconds(200))).wait(); },
                               {"does not answer within 0.2 s"}));
  pollfd waiting{.fd = listeners_.front().get(), .events = POLLIN};
  wait_for({&waiting, 1}, Milliseconds(60'000));
  EXPECT_EQ(read_all(accept_from(listeners_.front()).get(), "the connection"), "");
}

TEST(Addresses, OnlyThoseOfThisMachineArePublished) {
  EXPECT_EQ(published_addresses("127.0.0.1"), std::vector<std::string>{"127.0.0.1"});
  EXPECT_TRUE(published_addresses("192.0.2.1").empty());  // Reserved for documentation.
  EXPECT_EQ(address_facing("127.0.0.1"), "127.0.0.1");
}

}  // namespace
}  // namespace lockstep
