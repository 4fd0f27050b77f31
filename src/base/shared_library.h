#pragma once

#include <string>

namespace lockstep {

// A library that is loaded at run time, and never unloaded.
class SharedLibrary {
 public:
  // Throws a system error if it cannot be loaded.
  explicit SharedLibrary(const char* file);

  // Throws a system error if the library has no such function.
  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

  // The arguments must have the types of the function's parameters.
  template <class Result = int, class... Args>
  Result call(const char* name, Args... args) const {
    return function<Result(Args...)>(name)(args...);
  }

 private:
  void* symbol(const char* name) const;

  std::string file_;
  void* handle_;
};

}  // namespace lockstep

// In a struct that begins with a SharedLibrary `library`: a member `name` that points to the
// library's function of that name after `prefix`, with the type that its header declares.
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared.
#define LOCKSTEP_IMPORT(prefix, name) \
  decltype(&::prefix##name) name = library.function<decltype(::prefix##name)>(#prefix #name)
// NOLINTEND(bugprone-macro-parentheses)
