#include "doctor/links.h"

#include <gtest/gtest.h>

#include <set>

namespace lockstep::checkup {
namespace {

using preflight::Status;

TEST(Links, RoundsCoverEveryPairOnceAndUseNoEndTwice) {
  constexpr size_t kGpus = 8;
  std::vector<int> nodes;
  for (size_t count = 1; count <= 9; ++count) {
    nodes.push_back(static_cast<int>(3 * count));  // Others did not join.
    std::set<std::pair<LinkEnd, LinkEnd>> pairs;
    const auto rounds = plan_rounds(nodes, kGpus, kGpus);
    for (const std::vector<Link>& round : rounds) {
      std::set<LinkEnd> busy;
      for (const Link& link : round) {
        EXPECT_TRUE(busy.insert(link.from).second && busy.insert(link.to).second);
        EXPECT_TRUE(link.from < link.to && pairs.emplace(link.from, link.to).second);
      }
    }
    EXPECT_EQ(pairs.size(), count * (kGpus - 1) + count * (count - 1) / 2 * kGpus);
    EXPECT_LE(rounds.size(), count + 2);
  }
}

TEST(Links, ALinkIsSlowOnlyBesideItsLike) {
  std::vector<Link> links;
  for (const std::vector<Link>& round : plan_rounds({0, 1}, 4, 4)) {
    for (Link link : round) {
      link.speed.bytes_per_second = link.within_node() ? 300e9 : 45e9;
      links.push_back(link);
    }
  }
  EXPECT_EQ(judge_links(links, true).at(0).status, Status::kPass);
  links.back().speed.bytes_per_second = 11e9;
  links.front().error = "no route";
  const std::vector<preflight::Finding> findings = judge_links(links, true);
  ASSERT_EQ(findings.size(), 2U);
  EXPECT_EQ(findings[0].status, Status::kFail);
  EXPECT_EQ(findings[1].status, Status::kWarn);
  EXPECT_TRUE(findings[1].detail.starts_with("node 0 GPU 3 - node 1 GPU 3 carries 11.00 GB/s"));
}

}  // namespace
}  // namespace lockstep::checkup
