#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string_view>

#include "base/error.h"

namespace lockstep::test {

// Succeeds if `action` throws an Error whose message holds every one of `parts`.
template <class Action>
::testing::AssertionResult fails_with(Action action,
                                      std::initializer_list<std::string_view> parts) {
  try {
    action();
  } catch (const Error& error) {
    for (const std::string_view part : parts) {
      if (std::string_view(error.what()).find(part) == std::string_view::npos) {
        return ::testing::AssertionFailure() << '"' << error.what() << "\" lacks \"" << part << '"';
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "no error was thrown";
}

}  // namespace lockstep::test
