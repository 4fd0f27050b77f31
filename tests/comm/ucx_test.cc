#include <dlfcn.h>
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sched.h>
#include <sys/shm.h>

#include <algorithm>
#include <ctime>
#include <fstream>
#include <iterator>
#include <sstream>

#include "base/random.h"
#include "comm/common.h"
#include "comm/forked_ranks.h"
#include "comm/interface.h"
#include "support/errors.h"

namespace lockstep::test {
namespace {

using Floats = std::vector<float>;
using Counts = std::vector<int64_t>;
using op::Pattern;

constexpr int64_t kLarge = 300'007;  // More than a shared-memory queue holds.

Layout one_group(int ranks, int nodes = 1) {
  return {.nodes = nodes, .lane_width = ranks, .stage_layers = {{0, 1}}};
}

// Small integers, whose sums are exact in any order.
float value_of(int rank, int64_t index) {
  return static_cast<float>((rank + 1) * (index % 1021));
}

float sum_of(int ranks, int64_t index) {
  const int weight = ranks * (ranks + 1) / 2;
  return value_of(weight - 1, index);
}

template <class Value>
Floats floats(Range range, Value value) {
  Floats result(range.size());
  for (int64_t i = range.begin; i < range.end; ++i) result[i - range.begin] = value(i);
  return result;
}

Floats values_of(int rank, Range range) {
  return floats(range, [&](int64_t i) { return value_of(rank, i); });
}

Collective in_place(Pattern pattern, int members, Floats& data, GroupId group = {0}) {
  return {pattern, group, DType::kF32, Counts(members, std::ssize(data)), data.data(), data.data()};
}

void run(Transport& transport, const Collective& collective) {
  transport.finish(transport.start(collective));
}

void check_whole_buffers(Transport& transport, int rank, int size, int64_t count) {
  Floats data = values_of(rank, {0, count});
  run(transport, in_place(Pattern::kAllReduce, size, data));
  EXPECT_TRUE(data == floats({0, count}, [&](int64_t i) { return sum_of(size, i); })) << count;
  data = values_of(rank, {0, count});
  run(transport, in_place(Pattern::kBroadcast, size, data));
  EXPECT_TRUE(data == values_of(0, {0, count})) << count;
}

void check_pieces(Transport& transport, int rank, const Counts& counts, bool nested) {
  const int size = static_cast<int>(counts.size());
  const std::vector<Range> pieces = comm::end_to_end(counts);
  const Range mine = pieces[rank];
  Floats gathered;
  for (int member = 0; member < size; ++member) {
    const Floats piece = values_of(member, pieces[member]);
    gathered.insert(gathered.end(), piece.begin(), piece.end());
  }
  Floats whole(gathered.size());
  Floats apart(mine.size());
  float* own = nested ? whole.data() + mine.begin : apart.data();

  for (const Pattern pattern : {Pattern::kGather, Pattern::kAllGather}) {
    std::ranges::fill(whole, -1.0F);
    std::ranges::copy(values_of(rank, mine), own);
    const bool takes = pattern == Pattern::kAllGather || rank == 0;
    run(transport, {pattern, {0}, DType::kF32, counts, own, takes ? whole.data() : nullptr});
    EXPECT_TRUE(!takes || whole == gathered);
  }
  std::ranges::copy(values_of(rank, {0, std::ssize(whole)}), whole.begin());
  run(transport, {Pattern::kReduceScatter, {0}, DType::kF32, counts, whole.data(), own});
  EXPECT_TRUE(Floats(own, own + mine.size()) ==
              floats(mine, [&](int64_t i) { return sum_of(size, i); }));
}

void check_every_pattern(ForkedRanks& ranks, int64_t largest = kLarge) {
  const int size = ranks.layout.world_size();
  ranks.run([&](Transport& transport, int rank) {
    for (const int64_t count : Counts{0, 1, 700, largest}) {
      check_whole_buffers(transport, rank, size, count);
      Counts counts(size);
      for (int member = 0; member < size; ++member) {
        counts[member] = (member + 2) % 3 * ceil_div(count, size);
      }
      check_pieces(transport, rank, counts, false);
      check_pieces(transport, rank, counts, true);
    }
  });
}

class UcxGroup : public ::testing::TestWithParam<std::pair<int, int>> {};

TEST_P(UcxGroup, RunsEveryPattern) {
  const auto [size, nodes] = GetParam();
  ForkedRanks ranks(one_group(size, nodes));
  check_every_pattern(ranks, size > 8 ? 40'001 : kLarge);
}

TEST_P(UcxGroup, SumsHaveTheSameBitsOnEveryMemberAndAtEverySize) {
  const auto [size, nodes] = GetParam();
  ForkedRanks(one_group(size, nodes)).run([size = size](Transport& transport, int rank) {
    const auto noise = [&](int64_t i) { return random_weight(rank, i % 500) * 1.7F; };
    Floats small = floats({0, 500}, noise);
    run(transport, in_place(Pattern::kAllReduce, size, small));
    Floats large = floats({0, 40'000}, noise);
    run(transport, in_place(Pattern::kAllReduce, size, large));
    EXPECT_TRUE(large == floats({0, 40'000}, [&](int64_t i) { return small[i % 500]; }));
    Floats of_first = small;
    run(transport, in_place(Pattern::kBroadcast, size, of_first));
    EXPECT_TRUE(small == of_first);
  });
}

INSTANTIATE_TEST_SUITE_P(RanksAndNodes, UcxGroup,
                         ::testing::Values(std::pair{2, 1}, std::pair{3, 3}, std::pair{7, 1},
                                           std::pair{6, 2}, std::pair{32, 4}));

TEST(Ucx, FinishesCollectivesOfSeveralGroupsInAnyOrder) {
  ForkedRanks ranks({.lane_width = 3, .stage_layers = {{0, 1}, {1, 2}}});
  ranks.run([&](Transport& transport, int rank) {
    const Place place = ranks.layout.place_of({rank});
    const GroupId lane = ranks.layout.lane_group(place);
    const GroupId link = ranks.layout.link_to_next_stage({.index = place.index});
    Floats first = values_of(place.index, {0, kLarge});
    Floats second = values_of(place.index, {5, kLarge});
    Floats passed = values_of(rank, {0, kLarge});
    std::array tickets{transport.start(in_place(Pattern::kAllReduce, 3, first, lane)),
                       transport.start(in_place(Pattern::kTransfer, 2, passed, link)),
                       transport.start(in_place(Pattern::kAllReduce, 3, second, lane))};
    std::ranges::rotate(tickets, tickets.begin() + place.index);
    for (const Transport::Ticket ticket : tickets) transport.finish(ticket);
    const auto sum = [](int64_t i) { return sum_of(3, i); };
    EXPECT_TRUE(first == floats({0, kLarge}, sum));
    EXPECT_TRUE(second == floats({5, kLarge}, sum));
    EXPECT_TRUE(passed == values_of(place.index, {0, kLarge}));
  });
}

TEST(Ucx, DeliversWhileTheSenderIsBusyElsewhere) {
  ForkedRanks ranks(one_group(2, 2));
  ranks.run([&](Transport& transport, int rank) {
    Floats data = values_of(rank, {0, kLarge});
    const Transport::Ticket ticket = transport.start(in_place(Pattern::kTransfer, 2, data));
    if (rank == 0) ranks.meet();
    transport.finish(ticket);
    if (rank == 1) ranks.meet();
    EXPECT_TRUE(data == values_of(0, {0, kLarge}));
  });
}

double cpu_seconds() {
  return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

class UcxLoss : public ::testing::TestWithParam<int> {};

TEST_P(UcxLoss, NamesADeadPeerSleepsMeanwhileAndTearsDown) {
  const int nodes = GetParam();
  ForkedRanks ranks(one_group(2, nodes));
  // Between nodes the connection itself tells, and the deadline is longer than the test may run.
  ranks.deadline = Milliseconds(nodes == 1 ? 3000 : 600'000);
  ranks.victim = 1;
  ranks.run([&](Transport& transport, int rank) {
    Floats data(kLarge);
    ranks.meet();
    if (rank == 1) raise(SIGKILL);
    const double before = cpu_seconds();
    EXPECT_TRUE(fails_with([&] { run(transport, in_place(Pattern::kAllReduce, 2, data)); },
                           {"tensor parallelism of lane 0", "(ranks 0-1)", "rank 1"}));
    EXPECT_LT(cpu_seconds() - before, 0.5);
    EXPECT_TRUE(fails_with([&] { transport.check(); }, {"rank 1"}));
  });
}

TEST_P(UcxLoss, GivesUpOnAFrozenPeerWithoutSpinningOnItsFullQueue) {
  ForkedRanks ranks(one_group(2, GetParam()));
  ranks.deadline = Milliseconds(3000);
  ranks.victim = 0;
  ranks.run([&](Transport& transport, int rank) {
    Floats frozen_pid{static_cast<float>(getpid())};
    run(transport, in_place(Pattern::kBroadcast, 2, frozen_pid));
    ranks.meet();
    if (rank == 0) raise(SIGSTOP);
    Floats data(1000);
    const Collective gather{Pattern::kGather, {0}, DType::kF32, {0, 1000}, data.data()};
    for (int i = 0; i < 200; ++i) transport.start(gather);
    const double before = cpu_seconds();
    EXPECT_TRUE(fails_with([&] { run(transport, in_place(Pattern::kTransfer, 2, data)); },
                           {"rank 1 waited 3 s", "for rank 0 to send 4000 bytes"}));
    EXPECT_LT(cpu_seconds() - before, 1.5);
    kill(static_cast<pid_t>(frozen_pid[0]), SIGKILL);
  });
}

INSTANTIATE_TEST_SUITE_P(Nodes, UcxLoss, ::testing::Values(1, 2));

TEST(Ucx, NamesAPeerThatSendsAnotherSize) {
  for (const int sent : {3, 5}) {
    ForkedRanks(one_group(2)).run([&](Transport& transport, int rank) {
      Floats data(rank == 0 ? sent : 4);
      const auto transfer = [&] { run(transport, in_place(Pattern::kTransfer, 2, data)); };
      if (rank == 0) return transfer();
      EXPECT_TRUE(fails_with(transfer, {"rank 0 sent", sent < 4 ? "fewer" : "more", "16 bytes"}));
    });
  }
}

TEST(Ucx, LeavesSignalsAlone) {
  for (const int signal : {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE}) {
    Dl_info owner{};
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (dladdr(reinterpret_cast<void*>(action.sa_handler), &owner) == 0) continue;
    EXPECT_EQ(std::string_view(owner.dli_fname).find("libucs"), std::string_view::npos) << signal;
  }
}

// What the kernel marks as deleted goes with its last user, however that one ends.
TEST(Ucx, SharesOnlyMemoryThatIsAlreadyDeleted) {
  ForkedRanks(one_group(2)).run([](Transport&, int) {
    std::ifstream maps("/proc/self/maps");
    int segments = 0;
    for (std::string line; std::getline(maps, line);) {
      EXPECT_EQ(line.find("/dev/shm"), std::string::npos) << line;
      if (line.find("/SYSV") == std::string::npos) continue;
      std::istringstream fields(line);
      const std::vector<std::string> words(std::istream_iterator<std::string>(fields), {});
      shmid_ds segment{};
      ASSERT_EQ(shmctl(std::stoi(words.at(4)), IPC_STAT, &segment), 0);
      EXPECT_NE(segment.shm_perm.mode & SHM_DEST, 0);
      ++segments;
    }
    EXPECT_GT(segments, 0);
  });
}

bool ip(const std::string& arguments) {
  return wait_status(fork_child([&] {
           std::istringstream text("ip " + arguments);
           std::vector<std::string> words(std::istream_iterator<std::string>(text), {});
           std::vector<char*> argv(words.size() + 1);
           std::ranges::transform(words, argv.begin(), [](std::string& w) { return w.data(); });
           execvp("ip", argv.data());
           _exit(1);
         })) == 0;
}

// Makes two private network namespaces that a veth pair joins, and returns their descriptors.
std::vector<int> join_two_namespaces(const std::array<std::string, 2>& addresses) {
  const uid_t user = getuid();
  if (unshare(CLONE_NEWUSER) != 0) return {};
  std::ofstream("/proc/self/uid_map") << fmt::format("0 {} 1", user);
  std::vector<int> spaces;
  while (spaces.size() < 2 && unshare(CLONE_NEWNET) == 0) {
    spaces.push_back(open("/proc/self/ns/net", O_RDONLY));
  }
  bool made =
      spaces.size() == 2 &&
      ip(fmt::format("link add v1 type veth peer name v0 netns /proc/self/fd/{}", spaces[0]));
  for (int node = 0; made && node < 2; ++node) {
    const bool ipv6 = addresses[node].find(':') != std::string::npos;
    made = setns(spaces[node], CLONE_NEWNET) == 0 && ip(fmt::format("link set v{} up", node)) &&
           ip(fmt::format("address add {}/24 dev v{} {}", addresses[node], node,
                          ipv6 ? "nodad" : "")) &&
           ip("link set lo up");
  }
  return made ? spaces : std::vector<int>{};
}

class UcxNamespaces : public ::testing::TestWithParam<std::array<std::string, 2>> {};

TEST_P(UcxNamespaces, RunsEveryPatternOverAVethPair) {
  constexpr int kUnavailable = 77;
  const int status = wait_status(fork_child([] {
    const std::vector<int> spaces = join_two_namespaces(GetParam());
    if (spaces.empty()) _exit(kUnavailable);
    ForkedRanks ranks(one_group(4, 2));
    ranks.prepare = [&](TransportOptions& options) {
      const int node = ranks.layout.node_of(options.rank);
      ASSERT_EQ(setns(spaces[node], CLONE_NEWNET), 0);
      options.local_address = GetParam()[node];
    };
    check_every_pattern(ranks);
  }));
  if (WEXITSTATUS(status) == kUnavailable) GTEST_SKIP() << "needs user namespaces and `ip`";
  EXPECT_EQ(status, 0);
}

INSTANTIATE_TEST_SUITE_P(Addresses, UcxNamespaces,
                         ::testing::Values(std::array<std::string, 2>{"10.7.0.1", "10.7.0.2"},
                                           std::array<std::string, 2>{"fd07::1", "fd07::2"}));

TEST(Interface, IsFoundByItsAddress) {
  for (const char* address : {"", "127.0.0.2", "::1", "::ffff:127.0.0.1"}) {
    EXPECT_EQ(comm::interface_with(address).name, "lo") << address;
  }
  EXPECT_TRUE(fails_with([] { comm::interface_with("203.0.113.9"); }, {"203.0.113.9", "no net"}));
  EXPECT_TRUE(fails_with([] { comm::interface_with("gpu-a"); }, {"gpu-a", "numeric"}));
}

}  // namespace
}  // namespace lockstep::test
