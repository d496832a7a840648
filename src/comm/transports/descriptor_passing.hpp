#pragma once

#include <cstdint>
#include <utility>

// Passing file descriptors between the processes of a machine, through Unix sockets. A system call
// that fails throws std::system_error.

namespace meshard::detail {

void check_system_call(bool succeeded, const char* name);

/// Owns a file descriptor, and closes it.
class FileDescriptor {
 public:
  explicit FileDescriptor(int number = -1) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor();

  explicit operator bool() const { return number_ >= 0; }
  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

/// A socket that receives descriptors. It leaves no file behind, and may hold as few as ten unread
/// messages.
class DescriptorInbox {
 public:
  /// Any process on the machine can find the name and send to it. So a message must also carry the
  /// secret, which only those who were given the address know.
  struct Address {
    std::uint64_t name = 0;
    std::uint64_t secret = 0;
  };

  struct Message {
    FileDescriptor descriptor;
    std::uint64_t number = 0;  ///< The sender's choice.
  };

  DescriptorInbox();

  [[nodiscard]] Address address() const { return address_; }

  /// Neither waits, so the ranks must meet between sending and receiving.
  static void send(Address to, const FileDescriptor& descriptor, std::uint64_t number);
  [[nodiscard]] Message receive() const;

 private:
  Address address_;
  FileDescriptor socket_;
};

}  // namespace meshard::detail
