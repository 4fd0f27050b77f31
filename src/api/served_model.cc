#include "api/served_model.h"

#include "api/field.h"
#include "api/order_reader.h"
#include "base/file.h"

namespace lockstep {

SamplingDefaults read_sampling_defaults(const std::string& path) {
  const JsonDocument config(read_file(path), path);
  try {
    return read_sampling(config.root(), {});
  } catch (const FieldError& error) {
    fail_input("{}: {}", path, error.what());
  }
}

}  // namespace lockstep
