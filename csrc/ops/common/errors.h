// Note [Errors keep their type]
// Which Python exception a C++ one becomes is torch's choice, and has changed between its releases.
// So we choose: each entry into our code turns ours into Python exceptions, which torch lets pass.
#pragma once

#include <exception>
#include <stdexcept>

namespace torchops {

struct OutOfDeviceMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class ErrorType { kValue, kMemory, kDeviceMemory };

// Throws that Python exception. Only the extension module can: the CUDA library links no Python.
using ErrorRaiser = void (*)(ErrorType type, const char* message);

// Hands one of our errors to `raise`, and throws any other as it is.
inline void raise_by_type(const std::exception_ptr& error, ErrorRaiser raise) {
  try {
    std::rethrow_exception(error);
  } catch (const std::invalid_argument& refusal) {
    raise(ErrorType::kValue, refusal.what());
  } catch (const std::bad_alloc& lack) {
    raise(ErrorType::kMemory, lack.what());
  } catch (const OutOfDeviceMemory& lack) {
    raise(ErrorType::kDeviceMemory, lack.what());
  }
}

}  // namespace torchops
