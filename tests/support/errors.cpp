#include "support/errors.hpp"

namespace meshard::test {

testing::AssertionResult mentions(std::string_view text, std::initializer_list<std::string> parts) {
  for (const std::string& part : parts) {
    if (text.find(part) == std::string_view::npos) {
      return testing::AssertionFailure() << "'" << part << "' is not in: " << text;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult fails(ErrorCode code, std::initializer_list<std::string> parts,
                               const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.code() == code) return mentions(error.what(), parts);
    return testing::AssertionFailure() << "code " << static_cast<int>(error.code()) << " and not "
                                       << static_cast<int>(code) << ": " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace meshard::test
