#include "support/process.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <sstream>
#include <stdexcept>

#include "support/errors.hpp"
#include "support/files.hpp"

namespace meshard::test {

Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Outcome execute(const Arguments& command, const Arguments& settings) {
  const Scratch scratch;
  // Open MPI 4's launchers race to make and remove a folder that they share.
  const std::string own_folder = "OMPI_MCA_orte_tmpdir_base=" + scratch.path().string();
  // A job that hangs fails its own test, with status 124.
  Arguments words =
      Arguments{"timeout", "--kill-after=5", "120", "env", own_folder} + settings + command;
  std::vector<char*> argv;
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  const std::string out = scratch.path() / "out";
  const std::string err = scratch.path() / "err";
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, out.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, err.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int failed = posix_spawnp(&child, argv[0], &files, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  int status = 0;
  if (failed != 0 || waitpid(child, &status, 0) != child) {
    throw std::runtime_error("cannot run " + command[0]);
  }
  return {.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          .out = read_file(out),
          .err = read_file(err)};
}

Outcome launch(int ranks, const Arguments& command, const Arguments& settings) {
  return execute(Arguments{MPIEXEC, "-n", std::to_string(ranks)} + command, settings);
}

testing::AssertionResult ends_in_one_error(const Outcome& outcome,
                                           std::initializer_list<std::string> parts) {
  const std::vector<std::string> errors = lines_starting(outcome.err, "error: ");
  if (outcome.status != 1 || errors.size() != 1) {
    return testing::AssertionFailure()
           << "status " << outcome.status << " and " << errors.size() << " error lines in:\n"
           << outcome.err;
  }
  return mentions(errors[0], parts);
}

std::vector<std::string> lines_starting(const std::string& text, const std::string& prefix) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with(prefix)) lines.push_back(line);
  }
  return lines;
}

}  // namespace meshard::test
