// libFuzzer's entry points. All targets are one program, which runs the one that it is named after.
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <map>

#include "fuzz/fuzz.h"

namespace {

void (*chosen_target)(std::string_view) = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** arguments) {
  using namespace lockstep::test;
  const std::map<std::string, decltype(chosen_target)> targets = {
      {"grammar_fuzz", fuzz_grammar},     {"jinja_fuzz", fuzz_jinja},
      {"link_fuzz", fuzz_link},           {"reply_fuzz", fuzz_reply},
      {"requests_fuzz", fuzz_requests},   {"safetensors_fuzz", fuzz_safetensors},
      {"tokenizer_fuzz", fuzz_tokenizer}, {"wire_fuzz", fuzz_wire}};
  const auto found = targets.find(std::filesystem::path(**arguments).filename());
  if (found == targets.end()) {
    std::fprintf(stderr, "%s is no target: run one of the links NAME_fuzz\n", **arguments);
    std::exit(2);
  }
  chosen_target = found->second;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    chosen_target({reinterpret_cast<const char*>(data), size});
  } catch (const lockstep::Error& error) {
    if (error.kind() != lockstep::ErrorKind::kInput) throw;
  }
  return 0;
}
