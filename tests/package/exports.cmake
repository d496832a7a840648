# Checks what the shared library exports. Takes NM, LIBRARY and HEADERS.

execute_process(COMMAND ${NM} --dynamic --defined-only --demangle ${LIBRARY}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)

string(REGEX REPLACE "[0-9a-f]+ A MESHARD_[^\n]*\n" "" symbols "${symbols}")

file(GLOB_RECURSE c_headers ${HEADERS}/*.h)
set(declared "")
foreach(header IN LISTS c_headers)
  file(READ ${header} text)
  string(REGEX MATCHALL "[ \n]meshard_[a-z_]+\\([^)]*\\);" declarations "${text}")
  string(REGEX MATCHALL "meshard_[a-z_]+\\(" names "${declarations}")
  list(APPEND declared ${names})
endforeach()
list(TRANSFORM declared REPLACE "\\(" "")
foreach(name IN LISTS declared)
  if(NOT symbols MATCHES " T ${name}@@MESHARD_1\n")
    message(SEND_ERROR "${name} is declared, but not exported.")
  endif()
  string(REPLACE " T ${name}@@MESHARD_1\n" " T\n" symbols "${symbols}")
endforeach()

# The inline code of views calls these two.
string(REGEX REPLACE "[0-9a-f]+ T( meshard::detail::refuse_(elements|slice)[^\n]*)?\n" "" rest "${symbols}")
string(REGEX REPLACE "[0-9a-f]+ . ([a-z ]+ for )?meshard::([^d\n]|d[^e\n])[^\n]*\n" "" others "${rest}")
if(others OR rest MATCHES " . meshard::(kernels|capi)::")
  message(SEND_ERROR "More than the public API is exported:\n${others}")
endif()
