#include "preflight/checks.h"

#include <gtest/gtest.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/file.h"
#include "preflight/agreement.h"
#include "preflight/driver.h"
#include "preflight/name_filter.h"
#include "preflight/preflight.h"
#include "preflight/probe_process.h"
#include "preflight/probes.h"
#include "support/errors.h"

namespace lockstep::preflight {
namespace {

using enum Status;
using test::fails_with;

constexpr const char* kWithImex = "tests/preflight/machines/gb200";
constexpr const char* kWithoutImex = "tests/preflight/machines/gb200_without_imex";

testing::AssertionResult is(const std::vector<Finding>& findings, const std::string& check,
                            Status status, const std::string& words = "") {
  for (const Finding& finding : findings) {
    if (finding.check != check) continue;
    const std::string text = finding.detail + " | " + finding.fix;
    const bool right = finding.status == status && text.find(words) != std::string::npos &&
                       finding.fix.empty() == (status < kWarn);
    return testing::AssertionResult(right) << static_cast<int>(finding.status) << ": " << text;
  }
  return testing::AssertionFailure() << "no finding of " << check;
}

void start(int nodes, const std::string& root) {
  const Layout layout{.nodes = nodes, .lanes = 4, .stage_layers = {{0, 1}}};
  enforce(check_node(layout, {.system_root = root}));
}

// A node of 8 GPUs among two, whose files the test writes.
class Checks : public testing::Test {
 protected:
  Checks() : root_(testing::TempDir() + "preflight.XXXXXX") {
    LOCKSTEP_CHECK(mkdtemp(root_.data()) != nullptr);
  }
  ~Checks() override { std::filesystem::remove_all(root_); }

  void put(const std::string& path, const std::string& content = "") {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    write_file(root_ + path, content + "\n");
  }

  void add_port(const std::string& device, const std::string& state = "4: ACTIVE",
                const std::string& layer = "InfiniBand") {
    put("/sys/class/infiniband/" + device + "/ports/1/state", state);
    put("/sys/class/infiniband/" + device + "/ports/1/link_layer", layer);
    put("/dev/infiniband/uverbs0");
  }

  // With `settings` in NCCL's and UCX's files, and nothing from the test's own environment.
  Machine machine(const std::string& settings = "") {
    put("/etc/nccl.conf", settings);
    put("/etc/ucx/ucx.conf", settings);
    Machine machine = read_machine(root_);
    std::erase_if(machine.variables, [](const SiteSetting& each) { return each.file.empty(); });
    machine.interfaces = {
        {"lo", "127.0.0.1", 65536}, {"eth0", "10.1.0.5", 1500}, {"bond0", "10.2.0.5", 9000}};
    return machine;
  }

  std::vector<Finding> check(const Machine& machine) const {
    return check_machine(machine, job_, Scope::kEverything);
  }
  std::vector<Finding> check(const std::string& settings = "") { return check(machine(settings)); }
  std::vector<Finding> compare(const Machine& first, const Machine& second) const {
    return compare_members(std::vector<Member>{{0, true, first, job_}, {1, true, second, job_}});
  }

  std::string root_;
  Job job_{.gpus = true, .nodes = 2, .local_ranks = 8, .address = "10.2.0.5"};
};

TEST(StartUp, OnlyACellOfSeveralNodesNeedsImex) {
  EXPECT_TRUE(
      fails_with([] { start(2, kWithoutImex); }, {"no usable IMEX channel", "channel0 c 234 0"}));
  EXPECT_NO_THROW(start(1, kWithoutImex));
  EXPECT_NO_THROW(start(2, kWithImex));
  EXPECT_TRUE(fails_with([] { start(1, "no/such/folder"); }, {"--system-root"}));
}

TEST_F(Checks, ACpuCellIsNotRefusedForWhatOnlyGpusUse) {
  put("/proc/devices", "234 nvidia-caps-imex-channels");
  put("/dev/nvidiactl");
  put("/etc/nccl.conf", "NCCL_SOCKET_IFNAME=nope\nNCCL_IB_HCA=nope\nNCCL_COMM_BLOCKING=1");
  EXPECT_NO_THROW(start(2, root_));
  put("/simulated-gpus", "name=H100");
  EXPECT_THROW(start(2, root_), Error);
}

TEST_F(Checks, WhatAJobDoesNotUseOnlyWarns) {
  job_.nodes = 1;
  EXPECT_TRUE(is(check(read_machine(kWithoutImex)), "imex", kWarn, "does not need it"));
}

TEST_F(Checks, ImexIsNeededExactlyWhereNcclWouldUseTheFabric) {
  put("/simulated-gpus", "name=GB200 state=3 cluster=ab clique=1");
  EXPECT_TRUE(is(check(), "imex", kFail, "NCCL_MNNVL_ENABLE=0"));
  for (const char* off : {"NCCL_MNNVL_ENABLE=0", "NCCL_CUMEM_ENABLE=0", "NCCL_P2P_DISABLE=1"}) {
    EXPECT_TRUE(is(check(off), "imex", kWarn)) << off;
  }
  job_.nodes = 1;
  EXPECT_TRUE(is(check("NCCL_MNNVL_ENABLE=1"), "imex", kFail));
  job_.nodes = 2;
  put("/simulated-gpus", "name=H100 state=3");  // One board of NVSwitches has no cluster id.
  EXPECT_TRUE(is(check(), "imex", kNotChecked));
  EXPECT_TRUE(is(check(), "nvlink fabric", kPass, "own fabric"));
}

TEST_F(Checks, AChannelMustBeTheDriversDeviceAndWork) {
  put("/proc/devices", "234 nvidia-caps-imex-channels");
  put("/dev/nvidia-caps-imex-channels/channel3");
  EXPECT_NE(machine().imex.obstacle.find("not a device"), std::string::npos);
  const std::string other = root_ + "/dev/nvidia-caps-imex-channels/channel12";
  std::filesystem::create_symlink("/dev/null", other);  // Its major number is 1.
  EXPECT_NE(machine().imex.obstacle.find("is 1, and the driver's is 234"), std::string::npos);
  put("/proc/devices", "  1 nvidia-caps-imex-channels");
  EXPECT_EQ(machine().imex.channel, 12);

  Machine gb200 = read_machine(kWithImex);
  EXPECT_TRUE(is(check(gb200), "imex", kPass));
  gb200.gpus.items[2].fabric_error = "cuMemImportFromShareableHandle returned 101";
  EXPECT_TRUE(is(check(gb200), "imex", kFail, "nvidia-imex-ctl"));
}

TEST_F(Checks, FabricHealthIsReadByField) {
  put("/simulated-gpus", "name=GB200 state=3 cluster=ab health=0xaa");
  EXPECT_TRUE(is(check(), "nvlink fabric", kPass));
  put("/simulated-gpus", "name=GB200 state=3 cluster=ab health=0xa9");
  EXPECT_TRUE(is(check(), "nvlink fabric", kWarn, "reduced"));
  put("/simulated-gpus", "name=GB200 state=3 cluster=ab\nname=GB200 state=2");
  EXPECT_TRUE(is(check(), "nvlink fabric", kWarn, "GPU 1 has not joined"));
}

// The rules are those of "Binary Compatibility" and "PTX Compatibility" in CUDA's programming
// guide.
TEST_F(Checks, TheBuildMustHaveCodeForEachGpu) {
  for (const auto& [gpu, status] : {std::pair{"capability=90 code=sm_90a", kPass},
                                    {"capability=100 code=sm_90a", kFail},
                                    {"capability=100 code=compute_90a", kFail},
                                    {"capability=89 code=sm_80,sm_90a", kPass},
                                    {"capability=80 code=sm_86", kFail},
                                    {"capability=90 code=sm_80", kFail},
                                    {"capability=103 code=sm_100", kPass},
                                    {"capability=103 code=sm_100a", kFail},
                                    {"capability=120 code=compute_100f", kFail},
                                    {"capability=120 code=compute_80", kPass},
                                    {"capability=75 code=compute_80", kFail}}) {
    put("/simulated-gpus", gpu);
    EXPECT_TRUE(is(check(), "gpu code", status)) << gpu;
  }
  Machine without_cuda = machine();
  without_cuda.gpu_code.clear();
  EXPECT_TRUE(is(check(without_cuda), "gpu code", kWarn, "built for the CPU"));
}

TEST_F(Checks, ServeIsRefusedOnlyForTheGpusThatItTakes) {
  put("/simulated-gpus", "name=H100 capability=90 code=sm_90a\nname=B200 capability=100");
  const Layout layout{.stage_layers = {{0, 1}}};
  EXPECT_NO_THROW(enforce(check_node(layout, {.system_root = root_})));
  EXPECT_TRUE(
      fails_with([&] { enforce(check_node(layout, {.system_root = root_, .first_gpu = 1})); },
                 {"GPU 1 (simulated B200) is sm_100", "-DCMAKE_CUDA_ARCHITECTURES=100"}));
}

TEST(NameFilter, FollowsNcclsManual) {
  EXPECT_TRUE(NameFilter("eth").selects("eth1"));
  EXPECT_FALSE(NameFilter("=eth").selects("eth1"));
  EXPECT_TRUE(NameFilter("=eth0,eth1").selects("eth1"));
  EXPECT_FALSE(NameFilter("^docker").selects("docker0"));
  EXPECT_TRUE(NameFilter("^=docker0").selects("docker01"));
  EXPECT_TRUE(NameFilter("=mlx5_0:1,mlx5_1:2:0").selects("mlx5_1", 2));
  EXPECT_FALSE(NameFilter("=mlx5_0:1,mlx5_1:2:0").selects("mlx5_1", 1));
  EXPECT_TRUE(NameFilter("").selects("anything"));
}

TEST_F(Checks, NcclsInterface) {
  const char* name = "nccl interface";
  EXPECT_TRUE(is(check(), name, kNotChecked));
  EXPECT_TRUE(is(check("NCCL_SOCKET_IFNAME=bond"), name, kPass));
  EXPECT_TRUE(is(check("NCCL_SOCKET_IFNAME=ib0"), name, kFail, "NCCL_SOCKET_IFNAME==bond0"));
  EXPECT_TRUE(is(check("NCCL_SOCKET_IFNAME=eth"), name, kWarn, "from /etc/nccl.conf"));
  EXPECT_TRUE(is(check("NCCL_SOCKET_IFNAME=^docker"), name, kFail, "selects lo"));
  EXPECT_TRUE(is(check("NCCL_SOCKET_IFNAME=bond\nNCCL_SOCKET_FAMILY=AF_INET6"), name, kFail));
}

TEST_F(Checks, UcxDevices) {
  job_.gpus = false;
  add_port("mlx5_0");
  EXPECT_TRUE(is(check("UCX_NET_DEVICES=bond0,mlx5_0:1"), "ucx devices", kPass));
  EXPECT_TRUE(is(check("UCX_NET_DEVICES=bond0,ib0"), "ucx devices", kWarn, "names ib0"));
  EXPECT_TRUE(is(check("UCX_NET_DEVICES=bond"), "ucx devices", kFail));
}

TEST_F(Checks, AHostNameOnLoopbackWarns) {
  put("/etc/hosts", "127.0.0.1 localhost\n127.0.1.1\t" + machine().host + " # Debian's default");
  EXPECT_TRUE(is(check(), "host name", kWarn));
  Machine node = machine();
  node.variables = {{"GLOO_SOCKET_IFNAME", "bond0"}};
  EXPECT_TRUE(is(check(node), "host name", kPass));
  node.variables = {{"GLOO_SOCKET_IFNAME", "bond1"}};
  EXPECT_TRUE(is(check(node), "host name", kWarn, "bond1"));
}

TEST_F(Checks, SharedMemoryAndLimits) {
  put("/proc/self/limits",
      "Max stack size            unlimited            unlimited            bytes\n"
      "Max open files            1024                 524288               files");
  Machine node = machine();
  EXPECT_TRUE(is(check(node), "shared memory", kNotChecked));
  for (const auto& [bytes, status] : {std::pair{0, kFail}, {64 << 20, kWarn}, {1 << 30, kPass}}) {
    node.shared_bytes = bytes;
    EXPECT_TRUE(is(check(node), "shared memory", status));
  }
  node.nccl_version = 22803;
  EXPECT_TRUE(is(check(node), "limits", kPass, "524288"));
  node.nccl_version = 22705;
  EXPECT_TRUE(is(check(node), "limits", kWarn, "ulimit -s"));
  node.open_files = 1024;
  EXPECT_TRUE(is(check(node), "limits", kWarn, "nofile"));
}

TEST_F(Checks, EndlessWaits) {
  EXPECT_TRUE(is(check("NCCL_IB_TIMEOUT=22\n#NCCL_COMM_BLOCKING=1"), "nccl settings", kPass));
  EXPECT_TRUE(is(check("NCCL_IB_TIMEOUT=32"), "nccl settings", kWarn));
  EXPECT_TRUE(is(check("NCCL_COMM_BLOCKING=1"), "nccl settings", kFail));
  EXPECT_TRUE(is(check("NCCL_COMM_ID=node0:1234"), "nccl settings", kFail));
}

TEST_F(Checks, RdmaAdapters) {
  const char* name = "rdma adapters";
  EXPECT_TRUE(is(check(), name, kNotChecked));
  for (const char* device : {"mlx5_1", "mlx5_2", "mlx5_10"}) add_port(device);
  add_port("mlx5_3", "1: DOWN");
  EXPECT_TRUE(is(check("NCCL_IB_HCA=mlx5"), name, kPass, "mlx5_1:1, mlx5_2:1, mlx5_10:1"));
  EXPECT_TRUE(is(check("NCCL_IB_HCA=mlx5_1:1,mlx5_2"), name, kWarn, "also matches mlx5_10"));
  EXPECT_TRUE(is(check("NCCL_IB_HCA=^mlx5_1"), name, kWarn, "NCCL_IB_HCA=^=mlx5_1 "));
  EXPECT_TRUE(is(check("NCCL_IB_HCA==mlx5_1:1,mlx5_2"), name, kPass));
  EXPECT_TRUE(is(check("NCCL_IB_HCA=mlx5_2"), name, kWarn, "8 ranks share mlx5_2:1"));
  EXPECT_TRUE(is(check("NCCL_IB_HCA=mlx5_2,mlx5_3"), name, kWarn, "mlx5_3:1 is DOWN"));
  EXPECT_TRUE(is(check("NCCL_IB_HCA=mlx5_2,mlx5_4"), name, kWarn, "names mlx5_4"));
  EXPECT_TRUE(is(check("NCCL_IB_HCA=mlx5_3"), name, kFail, "no active port"));
  EXPECT_TRUE(is(check("NCCL_IB_HCA=mlx5_3\nNCCL_IB_DISABLE=1"), name, kNotChecked));
  add_port("mlx5_bond_0", "4: ACTIVE", "Ethernet");
  EXPECT_TRUE(is(check(), name, kWarn, "mlx5_bond_0:1 is Ethernet"));
  std::filesystem::remove_all(root_ + "/dev/infiniband");
  EXPECT_TRUE(is(check(), name, kWarn, "pass /dev/infiniband"));
}

TEST_F(Checks, RoceGid) {
  add_port("mlx5_0", "4: ACTIVE", "Ethernet");
  put("/sys/class/infiniband/mlx5_0/ports/1/gid_attrs/types/2", "IB/RoCE v1");
  put("/sys/class/infiniband/mlx5_0/ports/1/gid_attrs/types/3", "RoCE v2");
  EXPECT_TRUE(is(check(), "roce gid", kPass));
  EXPECT_TRUE(is(check("NCCL_IB_GID_INDEX=3"), "roce gid", kPass));
  EXPECT_TRUE(is(check("NCCL_IB_GID_INDEX=2"), "roce gid", kWarn));
  EXPECT_TRUE(is(check("NCCL_IB_GID_INDEX=5"), "roce gid", kFail));
}

TEST_F(Checks, ARegistrationOutweighsWhatFilesSuggest) {
  add_port("mlx5_0");
  put("/proc/self/limits", "Max locked memory         65536                65536        bytes");
  Machine node = machine();
  EXPECT_TRUE(is(check(node), "locked memory", kWarn, "64.0 KiB"));
  EXPECT_TRUE(is(check(node), "gpudirect", kNotChecked));
  node.registrations.items = {{.device = "mlx5_0", .gpu_error = ""}};  // As root, with DMA-BUF.
  EXPECT_TRUE(is(check(node), "locked memory", kPass));
  EXPECT_TRUE(is(check(node), "gpudirect", kPass));
  node.has_peer_memory = true;
  node.registrations.items = {{.device = "mlx5_0", .host_error = "ENOMEM", .gpu_error = "EFAULT"}};
  EXPECT_TRUE(is(check(node), "locked memory", kFail, "memlock=-1"));
  EXPECT_TRUE(is(check(node), "gpudirect", kWarn, "EFAULT"));
}

TEST_F(Checks, NodesAreCompared) {
  Machine first = read_machine(kWithImex);
  first.nccl_version = 22803;
  first.boot_id = "one";
  first.variables = {{"NCCL_IB_HCA", "mlx5_0"}, {"NCCL_ALGO", "Ring"}};
  Machine second = first;
  second.boot_id = "two";
  second.variables[0].value = "mlx5_1";
  for (const Finding& finding : compare(first, second)) EXPECT_LE(finding.status, kPass);

  second.variables.pop_back();
  for (Machine* node : {&first, &second}) node->variables.push_back({"NCCL_HOSTID", "a"});
  second.nccl_version = 22705;
  second.imex.channel = 4;
  second.fabric.items[0].clique = 8;
  second.gpus.items.pop_back();
  second.rdma_ports = {{"mlx5_1", 1, "ACTIVE", "Ethernet"}};
  const std::vector<Finding> findings = compare(first, second);
  EXPECT_TRUE(is(findings, "same settings", kWarn, "NCCL_ALGO is not set on node 1"));
  EXPECT_TRUE(is(findings, "same nccl", kFail, "NCCL 2.27.5 on node 1"));
  EXPECT_TRUE(is(findings, "same channel", kFail, "channel 4 on node 1"));
  EXPECT_TRUE(is(findings, "same domain", kWarn, "--segment"));
  EXPECT_TRUE(is(findings, "same devices", kFail, "3 GPUs on node 1"));
  EXPECT_TRUE(is(findings, "same network", kFail, "TCP on node 0"));
  EXPECT_TRUE(is(findings, "host ids", kFail));
  first.rdma_ports = {{"mlx5_0", 1, "ACTIVE", "Ethernet"}, {"mlx5_0", 2, "ACTIVE", "InfiniBand"}};
  EXPECT_TRUE(is(compare(first, second), "same network", kWarn));
}

TEST_F(Checks, ProbesTryWhatNcclWould) {
  if (std::string_view(FAKE_DRIVERS).empty())
    GTEST_SKIP() << "the fake drivers need CUDA's headers";
  const std::string folder =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename(FAKE_DRIVERS);
  for (const char* file : {"/libcuda.so.1", "/libnvidia-ml.so.1", "/libibverbs.so.1"}) {
    const SharedLibrary loaded((folder + file).c_str());
  }
  add_port("mlx5_0");
  const auto probed = [&](const char* failing_call) {
    setenv("FAILING_CALL", failing_call, 1);
    Machine node = machine();
    node.imex.channel = 0;
    node.gpu_code = {"sm_90a"};
    probe_drivers(node, true, Milliseconds(60'000));
    return check(node);
  };
  const std::vector<Finding> healthy = probed("");
  EXPECT_TRUE(is(healthy, "gpus", kPass, "1 x NVIDIA GB200"));
  EXPECT_TRUE(is(healthy, "gpu code", kFail, "(NVIDIA GB200) is sm_100"));
  EXPECT_EQ(probe_gpu_models(Milliseconds(60'000)).items.at(0).capability, 100);
  EXPECT_TRUE(is(healthy, "nvlink fabric", kPass, "ab" + std::string(30, '0') + ".7"));
  for (const char* name : {"imex", "locked memory", "gpudirect"})
    EXPECT_TRUE(is(healthy, name, kPass));
  EXPECT_TRUE(is(probed("cuInit"), "gpus", kFail, "nvidia-fabricmanager"));
  EXPECT_TRUE(is(probed("cuMemImportFromShareableHandle"), "imex", kFail, "cuMemImport"));
  EXPECT_TRUE(is(probed("nvmlInit_v2"), "nvlink fabric", kNotChecked, "NVML crashed"));
  EXPECT_TRUE(is(probed("ibv_open_device"), "rdma adapters", kWarn, "ibv_open_device"));
  EXPECT_TRUE(is(probed("ibv_reg_mr"), "locked memory", kFail));
  EXPECT_TRUE(is(probed("ibv_reg_dmabuf_mr"), "gpudirect", kWarn));
}

TEST(ProbeProcess, SurvivesWhateverItsWorkDoes) {
  constexpr Milliseconds kAmple{60'000};
  const auto run = [](Milliseconds limit, std::string (*work)()) {
    return [=] { return run_isolated("the driver", limit, work); };
  };
  EXPECT_EQ(run(kAmple, [] { return std::string("fine"); })(), "fine");
  EXPECT_TRUE(fails_with(run(kAmple, []() -> std::string { fail_input("refused"); }), {"refused"}));
  EXPECT_TRUE(fails_with(run(kAmple, []() -> std::string { _exit(3); }), {"exited with status 3"}));
  EXPECT_TRUE(fails_with(run(kAmple, []() -> std::string { std::abort(); }), {"driver crashed"}));
  EXPECT_TRUE(fails_with(run(Milliseconds(50), [] { return std::to_string(raise(SIGSTOP)); }),
                         {"the driver did not answer within 0.05 s"}));
}

}  // namespace
}  // namespace lockstep::preflight
