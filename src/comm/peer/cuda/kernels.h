#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "comm/peer/peer_links.h"
#include "comm/peer/wait_board.h"
#include "program/inbox.h"

namespace lockstep::comm {

// What a kernel knows of its group.
struct PeerGroup {
  uint4* inboxes[kMostPeers] = {};  // By member: the part of its inbox that this group uses.
  int members = 0;
  int self = 0;
  uint32_t muted = 0;  // For --inject-fault: a bit for each member that gets nothing.

  WaitBoard* board = nullptr;
  int32_t* stamp = nullptr;  // Progress::op.
  int32_t op = 0;
  uint64_t deadline_nanoseconds = 0;

  cudaStream_t stream = nullptr;
  int most_blocks = 0;        // That are sure to run at once, which blocks that wait need.
  bool starts_early = false;  // While the kernel before still runs.
  // Whether later kernels may do so too. Under MPS they could leave a peer no room to run.
  bool lets_next_start = false;
};

// In place, on bfloat16. `clock` starts as zero, and counts the calls on the device.
void launch_all_reduce(const PeerGroup& channel, void* data, int words, uint32_t* clock);

struct ExchangeLaunch {
  const PeerGroup& channel;
  const ExchangeInbox& inbox;
  const ExchangeBuffers& rows;
};

void launch_send(const ExchangeLaunch& exchange);
void launch_receive(const ExchangeLaunch& exchange);
void launch_combine(const ExchangeLaunch& exchange);

}  // namespace lockstep::comm
