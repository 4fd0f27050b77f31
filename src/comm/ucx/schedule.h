#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "comm/transport.h"

// Collectives as rounds of point-to-point messages. Nothing here knows how messages travel.
//
// Every sum follows one tree, whatever the algorithm. With p the largest power of two within the
// group's size, member i + p is added to member i; then neighbours are added in pairs, those in
// pairs again, and so on. So a token's result does not depend on the batch that it is in.
namespace lockstep::ucx {

struct Send {
  int member = 0;
  std::span<const std::byte> data;
};

struct Receive {
  int member = 0;
  std::span<std::byte> data;
};

// `out` may be the same as an operand.
struct Sum {
  const float* left = nullptr;
  const float* right = nullptr;
  float* out = nullptr;
  int64_t count = 0;

  void run() const;
};

// The messages may travel in any order, except that those between two members keep theirs. When all
// are done the sums run, in order, and then the next round begins. No message is empty.
struct Round {
  std::vector<Send> sends;
  std::vector<Receive> receives;
  std::vector<Sum> sums;
};

// The part of member `me`. It copies that member's own piece of a gather at once. The rounds point
// into `scratch`, which is enlarged as needed.
std::vector<Round> schedule(const Collective& collective, int me, std::vector<float>& scratch);

}  // namespace lockstep::ucx
