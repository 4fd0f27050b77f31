// The input is a file. If it starts with a brace, it is a header, and gets its length and some
// data.
#include <sys/mman.h>

#include "base/file.h"
#include "base/wire.h"
#include "fuzz/fuzz.h"
#include "model/safetensors.h"

namespace lockstep::test {

void fuzz_safetensors(std::string_view input) {
  static const UniqueFd file(memfd_create("weights", 0));
  const std::string path = fmt::format("/proc/self/fd/{}", file.get());
  std::string content(input);
  if (input.starts_with('{')) {
    content = wire::encode(uint64_t{input.size()}) + content + std::string(4096, '\0');
  }
  write_file(path, content);
  for (const StoredTensor& tensor : read_safetensors_header(path)) {
    LOCKSTEP_CHECK(tensor.offset >= 0 && tensor.bytes >= 0);
    LOCKSTEP_CHECK(tensor.offset + tensor.bytes <= std::ssize(content));
  }
}

}  // namespace lockstep::test
