#pragma once

#include <nanobind/ndarray.h>

#include <optional>

#include "arguments.hpp"

namespace meshard::python {

/// DLPack's description of a dtype.
nb::dlpack::dtype dlpack_dtype(DType dtype);

/// The memory of a Python array, which it keeps alive: anything with the buffer protocol or with
/// DLPack. Make and destroy it with the GIL.
class Array {
 public:
  enum class Use : std::uint8_t { read, write };

  /// Holds nothing.
  Array() = default;

  /// Holds nothing for None. `role`, such as "the input", is for errors.
  Array(nb::handle object, Use use, const char* role);

  Array(Array&& other) noexcept;
  Array& operator=(Array&&) = delete;
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array();

  explicit operator bool() const { return object_.is_valid(); }

  /// For a use beyond the present call. A PyTorch tensor can be given other memory meanwhile, as by
  /// `module.half()`, which would free this memory.
  void hold_storage();

  /// Refuses an array that is not dense and row-major.
  [[nodiscard]] View view() const;

  /// The same. A record is a row: all elements that share their first index.
  [[nodiscard]] Records rows() const { return {view(), row_size_}; }

  /// The same. A record is one item of a structured array, or else one number.
  [[nodiscard]] Records items() const { return {view(), item_size_}; }

  /// With any strides that are not negative.
  [[nodiscard]] LocalArray strided() const;

  [[nodiscard]] Shape shape() const;

  /// The CUDA stream on which the array's library is working. Null is the legacy default stream.
  [[nodiscard]] void* stream() const { return stream_; }

  [[nodiscard]] Device device() const { return view_.device(); }

 private:
  void take_buffer(Use use);
  bool try_take_tensor();
  void take_capsule(Use use);
  void describe(const nb::dlpack::dltensor& tensor);
  template <class Integer>
  void measure(const Integer* shape, int dims);

  nb::object object_;
  nb::object storage_;
  const char* role_ = "";
  View view_;
  std::size_t item_size_ = 1;
  std::size_t row_size_ = 1;
  bool is_dense_ = true;
  void* stream_ = nullptr;

  // An array comes in one of two forms. The shape and strides belong to its library.
  std::optional<Py_buffer> buffer_;
  nb::dlpack::dltensor tensor_;
  nb::ndarray<nb::ro> capsule_;  ///< Owns `tensor_`, unless `object_` does.
};

}  // namespace meshard::python
