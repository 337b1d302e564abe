// libferry.so is compiled by a recent GCC, but shares the libstdc++ that its
// process has loaded already, which may be GCC 12's. These are the two
// functions that the former calls and the latter lacks.

#include <cxxabi.h>

#include <cstddef>
#include <exception>
#include <string>

#if defined(_GLIBCXX_RELEASE) && _GLIBCXX_RELEASE >= 13

// NOLINTNEXTLINE(bugprone-std-namespace-modification)
template void std::string::_M_replace_cold(char*, size_t, const char*, size_t,
                                           size_t);

extern "C" void __cxa_call_terminate(void* exception) noexcept {
  if (exception != nullptr) abi::__cxa_begin_catch(exception);
  std::terminate();
}

#endif
