// On imitated sysfs trees.
#include "worker/transfer/nearest_adapter.h"

#include <gtest/gtest.h>

#include "comm/interface.h"
#include "support/errors.h"
#include "support/scoped_variable.h"
#include "support/temporary_folder.h"

namespace lockstep {
namespace {

// Two sockets. GPUs 0 and 1 have an adapter each on their own PCIe switches, which hang from one
// root complex. GPU 2 has none, and shares only its socket with mlx5_10.
class NearestAdapter : public testing::Test {
 protected:
  static constexpr std::array kGpus = {"0000:13:00.0", "0000:23:00.0", "0000:91:00.0"};

  NearestAdapter() {
    add_gpu("pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0", kGpus[0], 0);
    add_gpu("pci0000:10/0000:10:02.0/0000:21:00.0/0000:22:00.0", kGpus[1], 0);
    add_gpu("pci0000:90/0000:90:01.0", kGpus[2], 1);
    add_adapter("mlx5_0", "pci0000:10/0000:10:02.0/0000:21:00.0/0000:22:01.0/0000:24:00.0", 0);
    add_adapter("mlx5_1", "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:01.0/0000:14:00.0", 0);
    add_adapter("mlx5_10", "pci0000:a0/0000:a0:01.0/0000:a1:00.0", 1);
  }

  void add_device(const std::string& path, int numa_node, const std::string& link) {
    root_.write("sys/devices/" + path + "/numa_node", std::to_string(numa_node) + "\n");
    std::filesystem::create_directories(std::filesystem::path(root_ / link).parent_path());
    std::filesystem::create_directory_symlink(root_ / ("sys/devices/" + path), root_ / link);
  }

  void add_gpu(const std::string& bridges, const std::string& address, int numa_node) {
    add_device(bridges + "/" + address, numa_node, "sys/bus/pci/devices/" + address);
  }

  void add_adapter(const std::string& name, const std::string& path, int numa_node) {
    add_device(path, numa_node, "sys/class/infiniband/" + name + "/device");
    set_port(name, "state", "4: ACTIVE");
    set_port(name, "link_layer", "InfiniBand");
  }

  void set_port(const std::string& name, const std::string& file, const std::string& value) {
    root_.write("sys/class/infiniband/" + name + "/ports/1/" + file, value + "\n");
  }

  std::string of_gpu(int32_t gpu, IbDevices named = {}) const {
    return nearest_adapter({kGpus.at(gpu), gpu, std::move(named), root_.path()});
  }

  test::ScopedVariable site_{"UCX_NET_DEVICES"};
  test::TemporaryFolder root_;
};

TEST_F(NearestAdapter, IsOnTheSameSwitchOrElseTheSameSocket) {
  EXPECT_EQ(of_gpu(0), "mlx5_1:1");
  EXPECT_EQ(of_gpu(1), "mlx5_0:1");
  EXPECT_EQ(of_gpu(2), "mlx5_10:1");
}

TEST_F(NearestAdapter, IsActiveAndOnEthernetOnlyIfAllAre) {
  set_port("mlx5_1", "link_layer", "Ethernet");
  EXPECT_EQ(of_gpu(0), "mlx5_0:1");
  set_port("mlx5_0", "state", "1: DOWN");
  EXPECT_EQ(of_gpu(0), "mlx5_10:1");
  set_port("mlx5_10", "link_layer", "Ethernet");
  EXPECT_EQ(of_gpu(0), "mlx5_1:1");
}

TEST_F(NearestAdapter, IsTakenInTurnWithoutATopology) {
  const auto of_rank = [&](int32_t rank) { return nearest_adapter({"", rank, {}, root_.path()}); };
  EXPECT_EQ(of_rank(0), "mlx5_0:1");
  EXPECT_EQ(of_rank(1), "mlx5_1:1");
  EXPECT_EQ(of_rank(5), "mlx5_10:1");
}

TEST_F(NearestAdapter, IsAmongThoseOfTheFlag) {
  EXPECT_EQ(of_gpu(0, {"mlx5_10,mlx5_0:1"}), "mlx5_0:1");
  EXPECT_EQ(of_gpu(2, {"mlx5_1"}), "mlx5_1:1");  // Not a prefix of mlx5_10.
  const IbDevices lists{.by_gpu = {"mlx5_10", "mlx5_1"}};
  EXPECT_EQ(of_gpu(0, lists), "mlx5_10:1");
  EXPECT_EQ(of_gpu(1, lists), "mlx5_1:1");
  EXPECT_TRUE(test::fails_with([&] { of_gpu(2, lists); }, {"no list for GPU 2"}));
  EXPECT_TRUE(test::fails_with([&] { of_gpu(0, {"mlx5_0,mlx5_7"}); }, {"mlx5_7", "mlx5_10:1"}));
  set_port("mlx5_0", "state", "1: DOWN");
  EXPECT_TRUE(test::fails_with([&] { of_gpu(0, {"mlx5_0"}); }, {"mlx5_0:1 (DOWN)"}));
}

TEST_F(NearestAdapter, IsAmongThoseOfUcxNetDevices) {
  for (const auto& [devices, port] : {std::pair("eth0,mlx5_0:1,mlx5_10:1", "mlx5_0:1"),
                                      {"^mlx5_1:1", "mlx5_0:1"},
                                      {"all", "mlx5_1:1"},
                                      {"eth0", ""}}) {
    const test::ScopedVariable site("UCX_NET_DEVICES", devices);
    EXPECT_EQ(of_gpu(0), port) << devices;
  }
  const test::ScopedVariable site("UCX_NET_DEVICES", "mlx5_0:1");
  EXPECT_TRUE(test::fails_with([&] { of_gpu(0, {"mlx5_1"}); }, {"UCX_NET_DEVICES=mlx5_0:1"}));
}

TEST(NarrowedDevices, KeepTheSitesInterfaces) {
  const auto narrow = [](const char* devices) {
    return comm::with_one_rdma_port(devices, "mlx5_1:1", {"mlx5_0:1", "mlx5_1:1", "mlx5_2:1"});
  };
  EXPECT_EQ(narrow("mlx5_0:1,bond0,mlx5_1:1,mlx5_2"), "bond0,mlx5_1:1");
  EXPECT_EQ(narrow("^docker0"), "^docker0,mlx5_0:1,mlx5_2:1");
  EXPECT_TRUE(narrow("all").starts_with("lo,") && narrow("all").ends_with(",mlx5_1:1"));
}

}  // namespace
}  // namespace lockstep
