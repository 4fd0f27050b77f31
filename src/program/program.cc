#include "program/program.h"

namespace lockstep {

BufferId Program::add(Buffer buffer) {
  buffers.push_back(std::move(buffer));
  return {static_cast<int32_t>(buffers.size()) - 1};
}

void Program::add(std::string name, op::Any body) {
  ops.push_back({std::move(name), body});
}

void Program::communicate(const std::string& name, op::Start start) {
  if (!start.group.valid()) return;
  const auto index = static_cast<int32_t>(ops.size());
  add(name, start);
  add(name, op::Finish{index});
}

int64_t Program::bytes_in(Storage storage) const {
  int64_t total = 0;
  for (const Buffer& buffer : buffers) total += buffer.storage == storage ? buffer.bytes() : 0;
  return total;
}

int64_t Program::cache_bytes_per_token() const {
  int64_t total = 0;
  for (const Buffer& buffer : buffers) {
    total += buffer.storage == Storage::kPlane ? buffer.row_bytes() : 0;
  }
  return total;
}

}  // namespace lockstep
