#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

namespace lockstep::jinja {

struct Statement;

// The subset of Jinja that chat templates use, in the environment that transformers gives them.
// Immutable, so threads may share one. Errors are input errors that start with the name and line.
class Template {
 public:
  // Throws for bad syntax and for any tag, filter, test, method or function that we lack.
  Template(std::string_view source, std::string name);

  // `variables` is an object. Throws if the template raises an error or passes a limit of heap.h.
  std::string render(const Json& variables) const;

 private:
  std::string name_;
  std::shared_ptr<const std::vector<Statement>> body_;
};

}  // namespace lockstep::jinja
