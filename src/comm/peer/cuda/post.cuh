#pragma once

#include "backend/cuda/context.h"
#include "backend/cuda/shared_memory.h"
#include "backend/cuda/warp.cuh"
#include "comm/peer/cuda/kernels.h"

// How kernels pass words. An empty word of an inbox has all bits set, and no 32 bits that are
// posted do, so a word shows by itself that it has arrived: there is no flag, and no fence to wait
// for. Whoever takes a word empties it. Each protocol sees to it that the word is not posted to
// again until the kernel that took it has ended.
namespace lockstep::comm {

inline constexpr uint32_t kEmpty = 0xffffffffU;

// Every thread calls it before it touches memory.
__device__ inline void enter(const PeerGroup& channel) {
#if __CUDA_ARCH__ >= 900
  if (channel.lets_next_start) asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline uint4 peek(const uint4* place) {
  uint4 word;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(place)
               : "memory");
  return word;
}

__device__ inline void poke(uint4* place, uint4 word) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(place), "r"(word.x),
               "r"(word.y), "r"(word.z), "r"(word.w)
               : "memory");
}

// In float32, bfloat16 and E4M3 alike, kEmpty is nothing but NaN, and so is what replaces it.
__device__ inline void post(const PeerGroup& channel, int member, int64_t offset, uint4 word) {
  if ((channel.muted >> member & 1) != 0) return;
  const auto visible = [](uint32_t bits) { return bits == kEmpty ? kEmpty >> 1 : bits; };
  poke(channel.inboxes[member] + offset,
       {visible(word.x), visible(word.y), visible(word.z), visible(word.w)});
}

// A word of this rank's inbox, and the entry of the WaitBoard that stands for its sender.
struct InboxWord {
  uint4* place = nullptr;
  volatile int32_t* mark = nullptr;
};

__device__ inline InboxWord from(const PeerGroup& channel, int member, int64_t offset) {
  return {channel.inboxes[channel.self] + offset, &channel.board->missing[member]};
}

// Reports a wait that has become long, and returns since when it has been. `since` is 0 at first.
__device__ __noinline__ inline uint64_t report_wait(const PeerGroup& channel,
                                                    volatile int32_t* mark, uint64_t since) {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  if (since == 0) since = now;
  *static_cast<volatile int32_t*>(channel.stamp) = channel.op;
  *mark = 1;
  if (channel.board->released != 0) __trap();
  if (static_cast<int64_t>(now - since) > static_cast<int64_t>(channel.deadline_nanoseconds)) {
    channel.board->overdue = 1;
    __threadfence_system();
    __trap();
  }
  return since;
}

// `word` is the result of a first peek, which callers make early so that several are in flight.
__device__ inline uint4 take(const PeerGroup& channel, InboxWord source, uint4 word) {
  constexpr uint32_t kPollsBetweenReports = 1 << 16;  // Some tens of milliseconds.
  uint64_t since = 0;
  for (uint32_t polls = 1; max(max(word.x, word.y), max(word.z, word.w)) == kEmpty; ++polls) {
    if (polls % kPollsBetweenReports == 0) since = report_wait(channel, source.mark, since);
    word = peek(source.place);
  }
  if (since != 0) *source.mark = 0;
  poke(source.place, {kEmpty, kEmpty, kEmpty, kEmpty});
  return word;
}

__device__ inline uint4 take(const PeerGroup& channel, InboxWord source) {
  return take(channel, source, peek(source.place));
}

// Calls use(i, word) with the word of source_of(i), for each i below `count` in turn.
template <class SourceOf, class Use>
__device__ void take_each(const PeerGroup& channel, int count, SourceOf source_of, Use use) {
  uint4 words[kMostPeers] = {};
#pragma unroll
  for (int i = 0; i < kMostPeers; ++i) {
    if (i < count) words[i] = peek(source_of(i).place);
  }
#pragma unroll
  for (int i = 0; i < kMostPeers; ++i) {
    if (i < count) use(i, take(channel, source_of(i), words[i]));
  }
}

// Adds those words to `first` in float32. All are bfloat16.
template <class SourceOf>
__device__ uint4 take_sum(const PeerGroup& channel, uint4 first, int count, SourceOf source_of) {
  float sum[8];
  cuda::unpack_bf16(first, sum);
  take_each(channel, count, source_of, [&](int, uint4 word) {
    float term[8];
    cuda::unpack_bf16(word, term);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += term[i];
  });
  return cuda::pack_bf16(sum);
}

template <class Arguments>
void launch(void (*kernel)(PeerGroup, Arguments), int blocks, int threads, const PeerGroup& channel,
            const Arguments& arguments) {
  constexpr const char* kFailure = "cannot launch a kernel over peer memory";
  cuda::check(cuda::reserve_shared_memory(reinterpret_cast<const void*>(kernel), 0), kFailure);
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(std::clamp(blocks, 1, channel.most_blocks)),
                                  .blockDim = dim3(threads),
                                  .stream = channel.stream,
                                  .attrs = &early,
                                  .numAttrs = channel.starts_early ? 1U : 0U};
  cuda::check(cudaLaunchKernelEx(&config, kernel, channel, arguments), kFailure);
}

}  // namespace lockstep::comm
