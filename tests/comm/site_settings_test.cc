#include "base/site_settings.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <list>

#include "base/file.h"
#include "comm/nccl_settings.h"
#include "support/errors.h"
#include "support/scoped_variable.h"

namespace lockstep::comm {
namespace {

using test::fails_with;
using test::ScopedVariable;

// A home folder of the test's own, and an environment with none of the variables that it tries.
class SiteSettings : public testing::Test {
 protected:
  SiteSettings() : folder_(testing::TempDir() + "site.XXXXXX") {
    LOCKSTEP_CHECK(mkdtemp(folder_.data()) != nullptr);
    variables_.emplace_back("HOME", folder_);
    for (const char* name : {"NCCL_CONF_FILE", "NCCL_DEBUG", "NCCL_RUNTIME_CONNECT", "NCCL_HOSTID",
                             "NCCL_SOCKET_IFNAME", "NCCL_NET", "NCCL_IB_DISABLE", "NCCL_RAS_ENABLE",
                             "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "UCX_TLS", "UCX_CONFIG_DIR"}) {
      variables_.emplace_back(name);
    }
  }
  ~SiteSettings() override { std::filesystem::remove_all(folder_); }

  void put(const std::string& path, const std::string& content) const {
    std::filesystem::create_directories(std::filesystem::path(folder_ + path).parent_path());
    write_file(folder_ + path, content);
  }

  // With the folder as the system's root.
  std::string winner(const char* name) const {
    const std::vector<SiteSetting> settings = read_site_settings(folder_);
    const auto found = std::ranges::find(settings, name, &SiteSetting::name);
    return found == settings.end() ? "" : found->text();
  }

  std::string folder_;
  std::list<ScopedVariable> variables_;
};

TEST_F(SiteSettings, FollowNcclsOrder) {
  const ScopedVariable home("HOME", "/home/me");
  put("/etc/nccl.conf", "#NCCL_NET=Old\nNCCL_NET=IB\r\nNCCL_NET=Later\nUCX_TLS=tcp");
  EXPECT_EQ(winner("NCCL_NET"), "NCCL_NET=IB (from /etc/nccl.conf)");
  EXPECT_EQ(winner("UCX_TLS"), "");
  put("/home/me/.nccl.conf", "NCCL_NET=Mine");
  EXPECT_EQ(winner("NCCL_NET"), "NCCL_NET=Mine (from /home/me/.nccl.conf)");
  const ScopedVariable file("NCCL_CONF_FILE", "/job.conf");
  EXPECT_EQ(winner("NCCL_NET"), "NCCL_NET=IB (from /etc/nccl.conf)");
  put("/job.conf", "NCCL_NET==Job");
  EXPECT_EQ(winner("NCCL_NET"), "NCCL_NET==Job (from /job.conf)");
  const ScopedVariable variable("NCCL_NET", "");
  EXPECT_EQ(winner("NCCL_NET"), "NCCL_NET=");
}

TEST_F(SiteSettings, FollowUcxsOrder) {
  const ScopedVariable home("HOME", "/home/me");
  const ScopedVariable named("UCX_CONFIG_DIR", "/job");
  put("/etc/ucx/ucx.conf", "[site]\nUCX_TLS=first\n UCX_TLS = rc,sm ; RDMA\n; UCX_TLS=old\n");
  EXPECT_EQ(winner("UCX_TLS"), "UCX_TLS=rc,sm (from /etc/ucx/ucx.conf)");
  put("/home/me/ucx.conf", "UCX_TLS: tcp\r\n");
  EXPECT_EQ(winner("UCX_TLS"), "UCX_TLS=tcp (from /home/me/ucx.conf)");
  put("/job/ucx.conf", "UCX_TLS=ud");
  EXPECT_EQ(winner("UCX_TLS"), "UCX_TLS=ud (from /job/ucx.conf)");
  put(std::filesystem::current_path() / "ucx.conf", "UCX_TLS=dc");
  EXPECT_EQ(winner("UCX_TLS"), "UCX_TLS=dc (from ./ucx.conf)");
}

// NCCL reads its files into the environment, and leaves alone whatever is there already.
TEST_F(SiteSettings, OutweighTheDefaultsForNccl) {
  put("/.nccl.conf", "NCCL_SOCKET_IFNAME==bond0\nNCCL_DEBUG=INFO\nNCCL_NET=IB\n");
  prepare_nccl_environment({.rank = {3}, .local_address = "127.0.0.1", .shares_gpu = true});
  for (const char* name : {"NCCL_SOCKET_IFNAME", "NCCL_DEBUG", "NCCL_NET", "NCCL_IB_DISABLE"}) {
    EXPECT_EQ(std::getenv(name), nullptr) << name;
  }
  EXPECT_EQ(environment("NCCL_RUNTIME_CONNECT"), "0");
  EXPECT_EQ(environment("NCCL_HOSTID"), "rank3");

  put("/.nccl.conf", "");
  prepare_nccl_environment({.local_address = "127.0.0.1"});
  EXPECT_EQ(environment("NCCL_SOCKET_IFNAME"), "=lo");
}

TEST_F(SiteSettings, WithoutThemNcclListensOnLoopbackInACellOfOneNode) {
  prepare_nccl_environment({});
  EXPECT_EQ(environment("NCCL_SOCKET_IFNAME"), "=lo");
}

TEST_F(SiteSettings, AreRefusedAndHeededInAFileAsInTheEnvironment) {
  for (const char* line : {"NCCL_COMM_BLOCKING=1", "NCCL_COMM_ID=node0:1234"}) {
    put("/.nccl.conf", line);
    EXPECT_TRUE(fails_with([] { prepare_nccl_environment({}); }, {line, "/.nccl.conf"}));
  }
  for (const char* line : {"NCCL_P2P_DISABLE=1", "NCCL_P2P_LEVEL=LOC"}) {
    put("/.nccl.conf", line);
    EXPECT_TRUE(setting_against_peer_access().starts_with(line));
  }
  put("/.nccl.conf", "NCCL_P2P_DISABLE=0\nNCCL_P2P_LEVEL=NVL");
  EXPECT_EQ(setting_against_peer_access(), "");
}

}  // namespace
}  // namespace lockstep::comm
