//! How much memory the ranks can share out.

use std::fs;
use std::path::Path;

/// Returns the memory that the machine has available, or less if a control group (a container, a systemd unit) says so.
pub fn available_bytes() -> u64 {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> u64 {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let field = |text: &str, name: &str| {
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    let machine = field(&read(&root.join("proc/meminfo")), "MemAvailable:");
    let mut available = machine.map_or(u64::MAX, |kib| kib * 1024);

    for line in read(&root.join("proc/self/cgroup")).lines() {
        // File cache is left out of a group's usage, because the kernel gives it up on demand.
        let (mount, group, limit_files, usage_field) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            // Above `memory.high` the kernel stalls the group instead of killing it, which is no better.
            [_, "", group] => ("sys/fs/cgroup", group, &["memory.max", "memory.high"][..], "anon "),
            [_, "memory", group] => {
                ("sys/fs/cgroup/memory", group, &["memory.limit_in_bytes"][..], "total_rss ")
            }
            _ => continue,
        };
        for ancestor in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = root.join(mount).join(ancestor);
            if let Some(limit) =
                limit_files.iter().filter_map(|name| field(&read(&folder.join(name)), "")).min()
            {
                let used = field(&read(&folder.join("memory.stat")), usage_field).unwrap_or(0);
                available = available.min(limit.saturating_sub(used));
            }
        }
    }
    available
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in
            [("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n")].iter().chain(files)
        {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn the_tightest_control_group_bounds_available_memory() {
        assert_eq!(available_with(&[]), 8000 * 1024);
        let unified = [
            ("proc/self/cgroup", "0::/slice/unit\n"),
            ("sys/fs/cgroup/slice/unit/memory.max", "max\n"),
            ("sys/fs/cgroup/slice/memory.max", "5000\n"),
            ("sys/fs/cgroup/slice/memory.stat", "anon 1000\nfile 3000\n"),
        ];
        assert_eq!(available_with(&unified), 4000);
        for (folder, high, available) in [
            ("slice", "3000\n", 2000),
            ("slice", "9000\n", 4000),
            ("slice", "max\n", 4000),
            ("slice/unit", "50\n", 50),
        ] {
            let name = format!("sys/fs/cgroup/{folder}/memory.high");
            assert_eq!(available_with(&[&unified[..], &[(&name, high)]].concat()), available);
        }
        let legacy = [
            ("proc/self/cgroup", "5:cpu:/a\n4:memory:/docker/x\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n"),
        ];
        assert_eq!(available_with(&legacy), 700);
    }
}
