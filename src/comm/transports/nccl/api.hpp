#pragma once

#include <nccl.h>

#include <algorithm>
#include <cstdlib>
#include <string>

#include "core/fail.hpp"
#include "core/views.hpp"

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 19, 0), "meshard needs NCCL 2.19 or newer");

namespace meshard::detail {

/// One of NCCL's environment variables. It is empty if unset.
inline std::string_view nccl_setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// The version of the loaded library, which may be older than the header.
inline int nccl_version() {
  int version = 0;
  ncclGetVersion(&version);
  return version;
}

inline std::string describe_nccl_version() {
  const int version = nccl_version();
  return fmt::format("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

/// The kind of error, and NCCL's last warning, which usually gives the cause.
inline std::string describe_nccl_error(ncclResult_t status) {
  const char* detail = ncclGetLastError(nullptr);
  const bool has_detail = detail != nullptr && *detail != '\0';
  return fmt::format("{}{}{}", ncclGetErrorString(status), has_detail ? ": " : "",
                     has_detail ? detail : "");
}

/// Whether both the header and the loaded library have ncclCommRevoke.
inline bool nccl_can_revoke() {
  return std::min(NCCL_VERSION_CODE, nccl_version()) >= NCCL_VERSION(2, 28, 7);
}

/// Makes the communicator's work and calls end. It needs nccl_can_revoke().
void revoke(ncclComm_t comm);

/// Whether NCCL registers the memory of each call that it captures. That gives wrong data: it finds
/// registrations by address, and keeps them after their graph and their memory are gone. It also
/// garbles a transfer of which it could register only one end. So meshard turns it off by default.
bool nccl_registers_in_graphs();

/// Whether a call to a non-blocking communicator was accepted.
inline bool accepted(ncclResult_t status) {
  return status == ncclSuccess || status == ncclInProgress;
}

inline ncclDataType_t nccl_type(DType dtype) {
  switch (dtype) {
    case DType::f64: return ncclFloat64;
    case DType::f32: return ncclFloat32;
    case DType::f16: return ncclFloat16;
    case DType::bf16: return ncclBfloat16;
    case DType::i8: return ncclInt8;
    case DType::u8: return ncclUint8;
    case DType::i32: return ncclInt32;
    case DType::u32: return ncclUint32;
    case DType::i64: return ncclInt64;
    case DType::u64: return ncclUint64;
    default: return ncclUint8;
  }
}

/// A view in a dtype that NCCL has: complex numbers as pairs of reals, and other formats as bytes.
template <class AnyView>
AnyView for_nccl(AnyView view) {
  view = as_real(view);
  if (view.dtype() <= DType::u64) return view;
  return {view.data(), view.bytes(), DType::u8, view.device()};
}

/// An average maps to ncclSum, and the caller divides.
inline ncclRedOp_t nccl_op(Op op) {
  switch (op) {
    case Op::prod: return ncclProd;
    case Op::min: return ncclMin;
    case Op::max: return ncclMax;
    default: return ncclSum;
  }
}

}  // namespace meshard::detail
