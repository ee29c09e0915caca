#include "tpkit/cpu/cores.hpp"

#include "support/support.hpp"

namespace tests {

TEST_CASE("a quota is read from either version of cgroups, and from the groups above the own") {
  using Files = std::vector<std::pair<std::string, std::string>>;
  const auto cores = [](const std::string& groups, const Files& files) {
    const TemporaryFolder root;
    for (const char* folder : {"proc/self", "sys/fs/cgroup/job/step", "sys/fs/cgroup/cpu/job"})
      create_directories(root / folder);
    root.write("proc/self/cgroup", groups);
    for (const auto& [name, content] : files) root.write("sys/fs/cgroup/" + name, content);
    return cpu::detail::container_cores(root.path());
  };
  CHECK(cores("0::/\n", {{"cpu.max", "250000 100000\n"}}) == 3);
  CHECK(cores("0::/\n", {{"cpu.max", "max 100000\n"}}) == 0);
  CHECK(cores("0::/job/step\n", {{"job/step/cpu.max", "800 100"}, {"job/cpu.max", "200 100"}}) ==
        2);

  const std::string first = "5:cpuset:/other\n4:cpu,cpuacct:/job\n0::/\n";
  const auto quota = [](const std::string& folder, const char* microseconds) {
    return Files{{folder + "/cpu.cfs_quota_us", microseconds},
                 {folder + "/cpu.cfs_period_us", "100000"}};
  };
  CHECK(cores(first, quota("cpu/job", "400000")) == 4);
  CHECK(cores(first, quota("cpu", "50000")) == 1);
  CHECK(cores(first, quota("cpu/job", "-1")) == 0);
}

}  // namespace tests
