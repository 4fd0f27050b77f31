#pragma once

#include <boost/crc.hpp>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/file.h"

namespace lockstep::test {

inline std::string tokenizer_data(const std::string& name) {
  return "tests/text/data/tokenizers/" + name;
}

inline uint32_t crc32(std::string_view bytes) {
  boost::crc_32_type crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return crc.checksum();
}

inline std::string repeated(std::string_view text, size_t count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

}  // namespace lockstep::test

// Declares `name` as the folder in an environment variable, or skips the test.
#define FOLDER_OR_SKIP(name, variable)                        \
  const std::string name = ::lockstep::environment(variable); \
  if ((name).empty()) GTEST_SKIP() << (variable) << " is not set"
