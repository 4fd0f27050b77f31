#include "text/jinja/heap.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace lockstep::jinja {

void check_depth(int depth, int limit) {
  if (depth > limit) fail_input("it nests deeper than {} levels", limit);
}

DepthGuard Heap::descend() {
  spend_steps(1);
  return {depth_, kMaxDepth};
}

void Heap::spend_bytes(size_t bytes) {
  if (bytes > work_left_) fail_input("it takes too much work; send a shorter conversation");
  work_left_ -= bytes;
}

void Heap::spend_steps(size_t steps) {
  spend_bytes(std::min(steps, kMaxWork) * kWorkPerStep);
}

void Heap::append(std::string& text, std::string_view more) {
  if (text.size() + more.size() > kMaxStringBytes) {
    fail_input("it makes a text longer than {} bytes", kMaxStringBytes);
  }
  spend_bytes(more.size());
  text += more;
}

Value Heap::make_string(std::string text) {
  spend_bytes(text.size());
  text.shrink_to_fit();
  return std::string_view(strings_.emplace_back(std::move(text)));
}

Value Heap::make_list(std::vector<Value> items, List::Kind kind) {
  spend_steps(items.size() + 1);
  lists_.push_back({std::move(items), kind});
  return &lists_.back();
}

Dict* Heap::make_dict() {
  spend_steps(1);
  return &dicts_.emplace_back();
}

Loop* Heap::make_loop(std::vector<Value> items) {
  spend_steps(items.size() + 1);
  loops_.push_back({std::move(items)});
  return &loops_.back();
}

}  // namespace lockstep::jinja
