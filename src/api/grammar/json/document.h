#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "api/grammar/budget.h"
#include "base/json_fwd.h"

namespace lockstep::grammar {

// The JSON of a schema: its references, and errors that name a place in it.
class SchemaDocument {
 public:
  // `root` outlives it, and is called `name` in errors.
  SchemaDocument(const Json& root, std::string name, bool strict, Budget& budget);

  const Json& root() const { return root_; }
  bool is_strict() const { return strict_; }
  // Null if it is missing, or JSON's null, which some clients send for what they leave out.
  const Json* keyword(const Json& schema, std::string_view name) const;
  // Where the value of a $ref points. Null if that is in another document.
  const Json* target_of(const Json& reference) const;

  // These reject a keyword's value if it is of another kind.
  std::span<const Json> list(const Json& value) const;
  const std::string& text(const Json& value) const;
  int32_t count(const Json& value) const;  // Capped at INT32_MAX.

  // As in "schema.properties.a (type, pattern)".
  std::string describe_keywords(const Json& schema) const;
  // Throws a FieldError.
  [[noreturn]] void reject(const Json& value, std::string_view remedy) const;
  // Rejects a keyword's value, unless the schema is not strict: then the caller passes it over.
  void cannot_enforce(const Json& value, std::string_view when) const;

 private:
  void index(const Json& value, const Json* resource);

  const Json& root_;
  std::string name_;
  bool strict_;
  Budget& budget_;
  const char* id_keyword_ = "$id";
  // A resource is the root or a subschema with an $id. References are relative to theirs.
  std::unordered_map<const Json*, const Json*> resources_;  // Of each $ref.
  std::map<std::pair<const Json*, std::string>, const Json*> anchors_;
};

}  // namespace lockstep::grammar
