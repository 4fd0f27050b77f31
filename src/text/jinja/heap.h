#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace lockstep::jinja {

inline constexpr size_t kMaxStringBytes = size_t{32} << 20;  // The output is a string too.
inline constexpr size_t kMaxWork = size_t{512} << 20;        // In bytes made or scanned.
inline constexpr size_t kWorkPerStep = 32;  // Of an expression, a statement or a list item.
inline constexpr int kMaxDepth = 400;       // Of expressions, blocks, calls and values together.

// Throws an input error if `depth` is over `limit`.
void check_depth(int depth, int limit);

// Holds one level of a recursion, which it counts in `depth`.
class DepthGuard {
 public:
  DepthGuard(int& depth, int limit) : depth_(depth) { check_depth(++depth, limit); }
  DepthGuard(const DepthGuard&) = delete;
  ~DepthGuard() { --depth_; }

 private:
  int& depth_;
};

// Owns the values of one rendering, and bounds its time, memory and stack: passing a limit throws
// an input error. Nothing is freed until the end, so cycles and deep nesting are harmless.
class Heap {
 public:
  DepthGuard descend();  // It costs a step.
  void spend_bytes(size_t bytes);
  void spend_steps(size_t steps);
  void append(std::string& text, std::string_view more);

  Value make_string(std::string text);
  Value make_list(std::vector<Value> items, List::Kind kind = List::Kind::kList);
  Dict* make_dict();
  Loop* make_loop(std::vector<Value> items);

 private:
  std::deque<std::string> strings_;
  std::deque<List> lists_;
  std::deque<Dict> dicts_;
  std::deque<Loop> loops_;
  size_t work_left_ = kMaxWork;
  int depth_ = 0;
};

}  // namespace lockstep::jinja
