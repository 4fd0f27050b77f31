#pragma once

#include <memory>
#include <utility>

#include "api/grammar/reader.h"
#include "plan/request.h"

namespace lockstep::grammar {

// A constraint that remembers what it was compiled from, so that a router can pass that on.
class PortableConstraint final : public Constraint {
 public:
  PortableConstraint(std::shared_ptr<const Source> source, std::shared_ptr<Constraint> compiled)
      : source_(std::move(source)), compiled_(std::move(compiled)) {}

  const Format& format() const { return source_->format; }
  TokenMask allowed_after(std::span<const Token> output) override {
    return compiled_->allowed_after(output);
  }

 private:
  std::shared_ptr<const Source> source_;
  std::shared_ptr<Constraint> compiled_;
};

}  // namespace lockstep::grammar
