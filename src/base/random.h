#pragma once

#include <cstdint>

// Counter-based random numbers: a value depends on its key and counter alone, so it is the same
// on every rank and backend, in any batch. All of it is constexpr so that kernels can call it.
namespace lockstep {

// The finaliser of SplitMix64.
constexpr uint64_t mix_bits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  return mix_bits(key + (counter + 1) * 0x9e3779b97f4a7c15ULL);
}

// Uniform, and strictly between 0 and 1.
constexpr float random_unit(uint64_t key, uint64_t counter) {
  return (static_cast<float>(random_bits(key, counter) >> 41) + 0.5F) * 0x1p-23F;
}

// The key of the noise that picks a request's token at `position`.
constexpr uint64_t sampling_key(uint64_t seed, int64_t position) {
  return random_bits(mix_bits(seed), static_cast<uint64_t>(position));
}

// Uniform with mean 0 and variance 1.
constexpr float random_weight(uint64_t key, uint64_t counter) {
  return (random_unit(key, counter) - 0.5F) * 3.4641016F;
}

// Eight four-bit codes, uniform but for 0, which becomes 8. Their mean is then zero, both in E2M1
// and as integers less 8.
constexpr uint32_t random_codes(uint64_t key, uint64_t counter) {
  const auto codes = static_cast<uint32_t>(random_bits(key, counter));
  return codes | (~(codes << 1 | codes << 2 | codes << 3) & 0x88888888U);
}

}  // namespace lockstep
