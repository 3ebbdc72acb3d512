// Recent compilers make ordinary C++ refer to a few symbols that manylinux_2_28 lacks. With these
// private copies linked in, the binary asks the system for none of them.

#include <cxxabi.h>

#include <exception>
#include <new>
#include <sstream>

// GLIBC_2.32. Zero is the safe answer: reference counts stay atomic.
extern "C" {
char __libc_single_threaded = 0;
}

// GLIBCXX_3.4.26
template std::basic_ostringstream<char>::basic_ostringstream();
template std::basic_stringstream<char>::basic_stringstream();

namespace std {
// GLIBCXX_3.4.29
[[gnu::weak]] void __throw_bad_array_new_length() { throw bad_array_new_length(); }
// GLIBCXX_3.4.32. A marker, which nothing calls.
[[gnu::weak]] void ios_base_library_init() {}
}  // namespace std

// CXXABI_1.3.15
extern "C" [[gnu::weak]] void __cxa_call_terminate(void* exception) noexcept {
  if (exception) abi::__cxa_begin_catch(exception);
  std::terminate();
}
