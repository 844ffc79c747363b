//! Keeps a rank's threads and memory on one NUMA node.

use std::io;

/// A mask has room for as many CPUs or nodes as Linux can be built for.
const MASK_BITS: usize = 8192;
type Mask = [u64; MASK_BITS / 64];

fn mask(members: &[u32]) -> Mask {
    let mut mask: Mask = [0; _];
    for &member in members {
        if let Some(word) = mask.get_mut(member as usize / 64) {
            *word |= 1 << (member % 64);
        }
    }
    mask
}

/// Binds the calling thread, and those that it starts from now on, to a NUMA node and its `cpus`.
///
/// The node is preferred for memory and not required, so a full node slows a rank instead of killing it.
pub fn confine_to_node(node: u32, cpus: &[u32]) -> io::Result<()> {
    let cpus = mask(cpus);
    let nodes = mask(&[node]);
    // SAFETY: each mask is as long as its call is told, and the kernel only reads it.
    let failed = unsafe {
        libc::syscall(libc::SYS_sched_setaffinity, 0, size_of::<Mask>(), cpus.as_ptr()) != 0
            || libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, nodes.as_ptr(), MASK_BITS) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed_cpus() -> String {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim().into()
    }

    #[test]
    fn new_threads_stay_on_the_nodes_cpus() {
        let last = allowed_cpus().rsplit(['-', ',']).next().unwrap().to_owned();
        let cpu = last.parse().unwrap();
        let confined = std::thread::spawn(move || {
            // Containers and kernels without NUMA refuse the memory policy, which is set second.
            let _ = confine_to_node(0, &[cpu]);
            std::thread::spawn(allowed_cpus).join().unwrap()
        });
        assert_eq!(confined.join().unwrap(), last);
    }
}
