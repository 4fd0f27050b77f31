#pragma once

#include <array>
#include <cstdint>

#include "plan/speculation.h"

namespace lockstep {

// How often guesses of each kind have lately been right. A drafter says what the kinds are.
class AcceptanceRates {
 public:
  static constexpr int32_t kKinds = 17;

  void add(int32_t kind, bool right) {
    Tally& tally = tallies_.at(kind);
    tally.guesses = tally.guesses * kKeptByGuess + 1;
    tally.right = tally.right * kKeptByGuess + (right ? 1.0F : 0.0F);
  }

  // Without evidence it is `prior`.
  float rate(int32_t kind, float prior) const {
    const Tally& tally = tallies_.at(kind);
    return (tally.right + kPriorGuesses * prior) / (tally.guesses + kPriorGuesses);
  }

  // Once a step. Old evidence fades, so a drafter that was given up gets another try in the end.
  void age() {
    for (Tally& tally : tallies_) {
      tally = tally.guesses < kNegligible
                  ? Tally{}
                  : Tally{tally.guesses * kKeptByStep, tally.right * kKeptByStep};
    }
  }

 private:
  static constexpr float kKeptByGuess = 1 - 1.0F / 256;
  static constexpr float kKeptByStep = 1 - 1.0F / 1024;
  static constexpr float kPriorGuesses = 4;
  static constexpr float kNegligible = 0.01F;

  struct Tally {
    float guesses = 0;
    float right = 0;
  };
  std::array<Tally, kKinds> tallies_{};
};

// What a lane's next step could gain from drafts. Entry i is of the rows' draft i + 1.
struct Forecast {
  int32_t chains = 0;
  std::array<int32_t, kMaxDrafts> drafts{};
  std::array<float, kMaxDrafts> accepted{};  // As expected.
};

}  // namespace lockstep
