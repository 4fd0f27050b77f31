#include "comm/peer/cuda/post.cuh"

// In one shot, every member gets every term and adds them itself. In two, each adds up one share
// and passes that on, which takes another hop but moves less. The bits are the same.
//
// No member can end a call before all have begun it, and so have ended the one before. Two halves
// of the inbox, used in turn, are therefore enough.
namespace lockstep::comm {
namespace {

constexpr int kLeastThreads = 128;
constexpr int kMostThreads = 512;
// About what NVLink moves in the time of a hop.
constexpr int64_t kWordsWorthAHop = (1 << 20) / kWordBytes;

constexpr uint32_t kZeros = 0x80008000U;  // Negative ones, which leave every term as it is.

struct Message {
  uint4* data;
  int words;
  int share;  // The words that each member adds up.
  uint32_t* clock;
};

// Every call advances the clock by kTick, and is short of that until its last block has read it.
__device__ int half_in_use(uint32_t* clock) {
  constexpr uint32_t kTick = 1 << 16;
  __shared__ uint32_t time;
  if (threadIdx.x == 0) time = atomicAdd(clock, blockIdx.x == 0 ? kTick - (gridDim.x - 1) : 1);
  __syncthreads();
  return time / kTick % 2;
}

template <bool kTwoShots>
__global__ __launch_bounds__(kMostThreads) void sum_over_peers(
    const __grid_constant__ PeerGroup channel, const __grid_constant__ Message message) {
  enter(channel);
  const int members = channel.members;
  const int share = message.share;
  const int terms = half_in_use(message.clock) * kSumHalfWords;
  const int sums = terms + members * share;
  const int first = blockIdx.x * blockDim.x + threadIdx.x;
  const int stride = gridDim.x * blockDim.x;
  const auto word_of = [&](int member, int i) { return kTwoShots ? member * share + i : i; };
  // The members whose shares reach as far as word i.
  const auto owners = [&](int i) {
    return kTwoShots ? (message.words - i + share - 1) / share : members;
  };

  for (int i = first; i < share; i += stride) {
    const int count = owners(i);
    uint4 words[kMostPeers] = {};
#pragma unroll
    for (int member = 0; member < kMostPeers; ++member) {
      if (member < count) words[member] = message.data[word_of(member, i)];
    }
#pragma unroll
    for (int member = 0; member < kMostPeers; ++member) {
      if (member < count) post(channel, member, terms + channel.self * share + i, words[member]);
    }
  }
  for (int i = first; i < share && channel.self < owners(i); i += stride) {
    const uint4 sum = take_sum(channel, {kZeros, kZeros, kZeros, kZeros}, members, [&](int member) {
      return from(channel, member, terms + member * share + i);
    });
    if (!kTwoShots) message.data[i] = sum;
    for (int member = 0; kTwoShots && member < members; ++member) {
      post(channel, member, sums + word_of(channel.self, i), sum);
    }
  }
  for (int i = first; kTwoShots && i < share; i += stride) {
    const auto sum_of = [&](int member) {
      return InboxWord{channel.inboxes[channel.self] + sums + word_of(member, i),
                       &channel.board->missing_sum[member]};
    };
    take_each(channel, owners(i), sum_of,
              [&](int member, uint4 sum) { message.data[word_of(member, i)] = sum; });
  }
}

}  // namespace

void launch_all_reduce(const PeerGroup& channel, void* data, int words, uint32_t* clock) {
  const bool two_shots = int64_t{words} * (channel.members - 2) > kWordsWorthAHop;
  const int share = two_shots ? ceil_div(words, channel.members) : words;
  const int threads = std::clamp<int>(
      round_up(ceil_div(share, channel.most_blocks), cuda::kWarpSize), kLeastThreads, kMostThreads);
  launch(two_shots ? sum_over_peers<true> : sum_over_peers<false>, ceil_div(share, threads),
         threads, channel, Message{static_cast<uint4*>(data), words, share, clock});
}

}  // namespace lockstep::comm
