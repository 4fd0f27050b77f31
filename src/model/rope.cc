#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace lockstep {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr Bounds kStretch{1, 1e9};
constexpr Bounds kMagnitude{0, 1e3};

// Every scaled type slows some pairs by `factor`. `share` is 0 for a pair that keeps its speed.
void slow_down(float& frequency, double factor, double share) {
  share = std::clamp(share, 0.0, 1.0);
  frequency = static_cast<float>(frequency * (1 - share + share / factor));
}

std::string rope_type(const Config& rope) {
  return rope.choice(rope.has("rope_type") ? "rope_type" : "type",
                     {"default", "linear", "llama3", "yarn"});
}

double original_context(const Config& config, const Config& rope) {
  const char* key = "original_max_position_embeddings";
  if (config.has(key)) return config.number(key, kStretch);
  return rope.number(key, kStretch, config.number("max_position_embeddings", kPositive));
}

void apply_llama3(const Config& config, const Config& rope, RopeSpec& spec) {
  const double factor = rope.number("factor", kStretch);
  const double low = rope.number("low_freq_factor", kPositive);
  const double high = rope.number("high_freq_factor", kPositive);
  if (high <= low) rope.refuse("high_freq_factor", "it must exceed low_freq_factor");
  const double context = original_context(config, rope);
  for (float& frequency : spec.frequencies) {
    const double turns = context * frequency / kTurn;
    slow_down(frequency, factor, (high - turns) / (high - low));
  }
}

double magnitude(double factor, double weight) {
  return 0.1 * weight * std::log(factor) + 1;
}

void apply_yarn(const Config& config, const Config& rope, double theta, RopeSpec& spec) {
  const double factor = rope.number("factor", kStretch);
  const double context = original_context(config, rope);
  const auto pairs = static_cast<double>(spec.frequencies.size());
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(context / (times * kTurn)) / std::log(theta);
  };
  double first = pair_that_turns(rope.number("beta_fast", kPositive, 32));
  double last = pair_that_turns(rope.number("beta_slow", kPositive, 1));
  if (rope.with_defaults(R"({"truncate": true})").flag("truncate", false)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double ramp = last == first ? 0.001 : last - first;
  for (size_t i = 0; i < spec.frequencies.size(); ++i) {
    slow_down(spec.frequencies[i], factor, (static_cast<double>(i) - first) / ramp);
  }

  const double rotated = rope.number("mscale", kMagnitude, 0);
  const double all = rope.number("mscale_all_dim", kMagnitude, 0);
  const double scale = rotated > 0 && all > 0 ? magnitude(factor, rotated) / magnitude(factor, all)
                                              : magnitude(factor, 1);
  spec.scale = static_cast<float>(rope.number("attention_factor", kPositive, scale));
}

}  // namespace

// transformers 5 renamed both keys.
Config rope_object(const Config& config) {
  const Config old = config.object("rope_scaling");
  return old.keys().empty() ? config.object("rope_parameters") : old;
}

void refuse_ropes_by_layer(const Config& rope) {
  for (const std::string& key : rope.keys()) {
    if (rope.holds_object(key)) rope.refuse(key, "this family has no RoPE for one type of layer");
  }
}

RopeSpec read_rope(const Config& config, int32_t dimensions) {
  const Config rope = rope_object(config);
  refuse_ropes_by_layer(rope);
  for (const Config* holder : {&config, &rope}) {
    if (holder->number("partial_rotary_factor", kPositive, 1) != 1) {
      holder->refuse("partial_rotary_factor", "lockstep rotates only whole heads");
    }
  }
  const double theta = rope.number("rope_theta", kTheta, config.number("rope_theta", kTheta, 1e4));
  return read_rope(config, rope, theta, dimensions);
}

RopeSpec read_rope(const Config& config, const Config& rope, double theta, int32_t dimensions) {
  // In float32, as the models were trained: far positions magnify the last bit of a frequency.
  RopeSpec spec;
  for (int32_t i = 0; i < dimensions; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(dimensions);
    spec.frequencies.push_back(1 / std::pow(static_cast<float>(theta), exponent));
  }

  const std::string type = rope_type(rope);
  if (type == "linear") {
    const double factor = rope.number("factor", kStretch);
    for (float& frequency : spec.frequencies) slow_down(frequency, factor, 1);
  } else if (type == "llama3") {
    apply_llama3(config, rope, spec);
  } else if (type == "yarn") {
    apply_yarn(config, rope, theta, spec);
  } else if (rope.has("factor") && !rope.has("rope_type") && !rope.has("type")) {
    rope.refuse("rope_type", "a factor means nothing without it");
  }
  if (type != "default") {
    const double all =
        magnitude(rope.number("factor", kStretch), rope.number("mscale_all_dim", kMagnitude, 0));
    spec.yarn_softmax_factor = static_cast<float>(all * all);
  }
  return spec;
}

int32_t read_context_length(const Config& config) {
  constexpr double kLongest = std::numeric_limits<int32_t>::max();
  const int32_t stated = config.integer("max_position_embeddings", {2, kLongest});
  const Config rope = rope_object(config);
  const std::string type = rope_type(rope);
  if (type != "linear" && type != "yarn") return stated;
  const double stretched = original_context(config, rope) * rope.number("factor", kStretch);
  return static_cast<int32_t>(std::clamp<double>(stretched, stated, kLongest));
}

}  // namespace lockstep
