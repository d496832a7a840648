#include "array.hpp"

#include <bit>
#include <utility>

namespace meshard::python {
namespace {

using detail::refuse;
using Code = nb::dlpack::dtype_code;

/// DLPack's table of C functions, which PyTorch puts on its tensor class. Unlike `__dlpack__`, it
/// takes no Python call, accepts tensors that need gradients, and tells the current stream.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* previous_api;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** stream);
};

const ExchangeApi* exchange_api_of(nb::handle object) {
  static const nb::handle attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(object.type(), attribute, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api =
      static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return api->major_version == 1 && api->describe != nullptr ? api : nullptr;
}

std::optional<DType> dtype_of(nb::dlpack::dtype described) {
  for (std::size_t index = 0; index < kDTypeNames.size(); ++index) {
    if (dlpack_dtype(static_cast<DType>(index)) == described) return static_cast<DType>(index);
  }
  return std::nullopt;
}

/// A record moves as its bytes, which must not be the addresses of Python objects.
bool holds_objects(std::string_view record_format) {
  bool is_in_name = false;
  for (const char letter : record_format) {
    if (letter == ':') is_in_name = !is_in_name;
    if (letter == 'O' && !is_in_name) return true;
  }
  return false;
}

/// From a format of Python's `struct` module.
std::optional<DType> dtype_of(std::string_view format, std::size_t bytes) {
  if (format.find_first_of("@=<") == 0) format.remove_prefix(1);
  if (format.starts_with("T{"))
    return holds_objects(format) ? std::nullopt : std::optional(DType::bytes);
  const auto is_one_of = [&](std::string_view letters) {
    return format.size() == 1 && letters.find(format[0]) != std::string_view::npos;
  };
  const auto as = [&](Code code) {
    return dtype_of({static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(bytes * 8), 1});
  };
  if (is_one_of("fde")) return as(Code::Float);
  if (is_one_of("bhilqn")) return as(Code::Int);
  if (is_one_of("BHILQNc")) return as(Code::UInt);
  if (is_one_of("?")) return as(Code::Bool);
  if (format == "Zf" || format == "Zd") return as(Code::Complex);
  return std::nullopt;
}

bool is_row_major(const nb::dlpack::dltensor& tensor) {
  std::int64_t expected = 1;
  for (int dim = tensor.ndim - 1; dim >= 0 && tensor.strides != nullptr; --dim) {
    if (tensor.shape[dim] != 1 && tensor.strides[dim] != expected) return false;
    expected *= tensor.shape[dim];
  }
  return true;
}

/// PyTorch conjugates and negates lazily, by a flag that DLPack does not carry.
bool has_lazy_sign(nb::handle tensor, View view) {
  if (is_complex(view.dtype()) && nb::hasattr(tensor, "is_conj") &&
      nb::cast<bool>(tensor.attr("is_conj")())) {
    return true;
  }
  // Only the imaginary part of a conjugate is negated, and that is dense only if it is one number.
  return view.count() == 1 && is_castable_float(view.dtype()) && nb::hasattr(tensor, "is_neg") &&
         nb::cast<bool>(tensor.attr("is_neg")());
}

}  // namespace

nb::dlpack::dtype dlpack_dtype(DType dtype) {
  constexpr std::array<Code, kDTypeNames.size()> kCodes = {
      Code::Float, Code::Float, Code::Float, Code::Bfloat,        Code::Int,        Code::UInt,
      Code::Int,   Code::UInt,  Code::Int,   Code::UInt,          Code::Complex,    Code::Complex,
      Code::Int,   Code::UInt,  Code::Bool,  Code::Float8_E4M3FN, Code::Float8_E5M2};
  return {static_cast<std::uint8_t>(kCodes.at(static_cast<std::size_t>(dtype))),
          static_cast<std::uint8_t>(size_of(dtype) * 8), 1};
}

Array::Array(nb::handle object, Use use, const char* role) : Array() {
  if (object.is_none()) return;
  object_ = nb::borrow(object);
  role_ = role;
  // Arrays on a GPU may have the buffer protocol too, and then refuse it.
  if (PyObject_CheckBuffer(object.ptr()) != 0) {
    if (PyObject_GetBuffer(object.ptr(), &buffer_.emplace(), PyBUF_RECORDS_RO) == 0) {
      take_buffer(use);
      return;
    }
    buffer_.reset();
    PyErr_Clear();
  }
  if (!try_take_tensor()) take_capsule(use);
}

Array::Array(Array&& other) noexcept
    : object_(std::move(other.object_)),
      storage_(std::move(other.storage_)),
      role_(other.role_),
      view_(other.view_),
      item_size_(other.item_size_),
      row_size_(other.row_size_),
      is_dense_(other.is_dense_),
      stream_(other.stream_),
      buffer_(std::exchange(other.buffer_, std::nullopt)),
      tensor_(other.tensor_),
      capsule_(std::move(other.capsule_)) {}

Array::~Array() {
  if (buffer_) PyBuffer_Release(&*buffer_);
}

template <class Integer>
void Array::measure(const Integer* shape, int dims) {
  for (int dim = 1; dim < dims; ++dim) row_size_ *= static_cast<std::size_t>(shape[dim]);
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): the constructor has filled it.
void Array::take_buffer(Use use) {
  const Py_buffer& buffer = *buffer_;
  if (use == Use::write && buffer.readonly != 0) refuse("{} is read-only", role_);
  const std::string_view format = buffer.format != nullptr ? buffer.format : "B";
  const std::optional<DType> dtype = dtype_of(format, static_cast<std::size_t>(buffer.itemsize));
  if (!dtype) {
    refuse("{} has the format \"{}\", but must hold numbers in this machine's byte order", role_,
           format);
  }
  view_ = {buffer.buf, static_cast<std::size_t>(buffer.len) / size_of(*dtype), *dtype};
  row_size_ = item_size_ = static_cast<std::size_t>(buffer.itemsize) / size_of(*dtype);
  measure(buffer.shape, buffer.ndim);
  is_dense_ = PyBuffer_IsContiguous(&buffer, 'C') != 0;
}
// NOLINTEND(bugprone-unchecked-optional-access)

bool Array::try_take_tensor() {
  const ExchangeApi* const api = exchange_api_of(object_);
  if (api == nullptr) return false;
  if (api->describe(object_.ptr(), &tensor_) != 0) {
    const nb::python_error error;
    refuse("{} is no dense tensor in memory: {}", role_,
           detail::first_line(nb::str(error.value()).c_str()));
  }
  describe(tensor_);
  if (has_lazy_sign(object_, view_))
    refuse("{} is a lazy conjugate or negative; call resolve_conj() and resolve_neg()", role_);
  if (device() == Device::cuda &&
      api->current_stream(tensor_.device.device_type, tensor_.device.device_id, &stream_) != 0) {
    throw nb::python_error();
  }
  return true;
}

// Asked for no stream, a library orders its work on the array before CUDA's legacy default stream.
void Array::take_capsule(Use use) {
  nb::ndarray<> writable;
  if (nb::try_cast(object_, writable, /*convert=*/false)) {
    capsule_ = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(object_, capsule_, /*convert=*/false)) {
    throw nb::type_error(fmt::format("{} is a {}, but must be an array of numbers with DLPack or "
                                     "the buffer protocol, as NumPy, PyTorch and CuPy make them",
                                     role_, nb::inst_name(object_).c_str())
                             .c_str());
  } else if (use == Use::write) {
    refuse("{} is read-only", role_);
  }
  tensor_ = {.data = const_cast<void*>(capsule_.data()),
             .device = {capsule_.device_type(), capsule_.device_id()},
             .ndim = static_cast<std::int32_t>(capsule_.ndim()),
             .dtype = capsule_.dtype(),
             .shape = const_cast<std::int64_t*>(capsule_.shape_ptr()),
             .strides = const_cast<std::int64_t*>(capsule_.stride_ptr())};
  describe(tensor_);
}

void Array::describe(const nb::dlpack::dltensor& tensor) {
  const std::optional<DType> dtype = dtype_of(tensor.dtype);
  if (!dtype) {
    refuse("{} has a dtype that meshard lacks (DLPack's code {}, with {} bits)", role_,
           tensor.dtype.code, tensor.dtype.bits);
  }
  const int kind = tensor.device.device_type;
  const bool is_on_gpu = kind == nb::device::cuda::value || kind == nb::device::cuda_managed::value;
  if (!is_on_gpu && kind != nb::device::cpu::value && kind != nb::device::cuda_host::value)
    refuse("{} lies neither on the CPU nor on a CUDA device (DLPack's device {})", role_, kind);
  measure(tensor.shape, tensor.ndim);
  const std::size_t count = row_size_ * (tensor.ndim > 0 ? tensor.shape[0] : 1);
  if (tensor.data == nullptr && count > 0) {
    refuse(
        "{} is a {}, which has no memory: it was freed, or the tensor is distributed and you must "
        "pass its to_local()",
        role_, nb::inst_name(object_).c_str());
  }
  view_ = {count > 0 ? static_cast<std::byte*>(tensor.data) + tensor.byte_offset : nullptr, count,
           *dtype, is_on_gpu ? Device::cuda : Device::host};
  is_dense_ = count == 0 || is_row_major(tensor);
}

void Array::hold_storage() {
  if (object_ && !buffer_ && !capsule_.is_valid() && nb::hasattr(object_, "untyped_storage"))
    storage_ = object_.attr("untyped_storage")();
}

View Array::view() const {
  if (!is_dense_) {
    refuse(
        "{} is not contiguous in row-major order; pass a copy that is, as from "
        "numpy.ascontiguousarray or Tensor.contiguous",
        role_);
  }
  return view_;
}

Shape Array::shape() const {
  if (buffer_) return {buffer_->shape, buffer_->shape + buffer_->ndim};
  return {tensor_.shape, tensor_.shape + tensor_.ndim};
}

LocalArray Array::strided() const {
  LocalArray local{.data = view_, .shape = shape()};
  if (is_dense_) return local;
  std::int64_t last = 0;
  for (std::size_t dim = 0; dim < local.shape.size(); ++dim) {
    const std::int64_t unit = buffer_ ? buffer_->itemsize : 1;
    const std::int64_t stride = buffer_ ? buffer_->strides[dim] : tensor_.strides[dim];
    if (stride < 0 || stride % unit != 0)
      refuse("{} has a stride that is negative, or no whole number of elements", role_);
    local.strides.push_back(stride / unit);
    last += (local.shape[dim] - 1) * local.strides.back();
  }
  local.data = {view_.data(), static_cast<std::size_t>(last + 1), view_.dtype(), view_.device()};
  return local;
}

}  // namespace meshard::python
