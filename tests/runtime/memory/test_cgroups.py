import pytest

from shunter.runtime.memory import cgroups

VERSION_2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": "1000\n",
    "sys/fs/cgroup/job/memory.current": "900\n",
    "sys/fs/cgroup/job/memory.stat": "anon 300\nfile 600\nshmem 100\ninactive_file 400\nactive_file 100\n",
}
# The container is told its path on the host, and has its own group at the top.
VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 400\ntotal_active_file 100\n",
}


@pytest.mark.parametrize(
    ("files", "limits"), [(VERSION_2, [(1000, 400)]), (VERSION_1, [(1000, 400)]), ({}, [])]
)
def test_the_limits_above_a_process_count_what_the_kernel_cannot_take_back(tmp_path, files, limits):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroups.memory(tmp_path)) == limits
