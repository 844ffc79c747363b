//! Changes to the whole process, which are sound only before it has started a thread. Each one checks that.

#![allow(unsafe_code, reason = "setting a variable races with any thread that reads the environment")]

use std::ffi::OsStr;
use std::{fs, io};

/// The place of `num_threads` among the fields of `/proc/self/stat` that follow the program's name.
const THREADS_FIELD: usize = 17;

/// Sets a variable for a vendor's library to read. It fails once the process has started a thread.
pub fn set_environment_variable(name: &str, value: &OsStr) -> io::Result<()> {
    ensure_single_threaded()?;
    // SAFETY: this is the only thread, so nothing else uses the environment.
    unsafe { std::env::set_var(name, value) };
    Ok(())
}

pub(crate) fn ensure_single_threaded() -> io::Result<()> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    let after_name = stat.rsplit_once(')').map_or("", |(_, fields)| fields);
    match after_name.split_whitespace().nth(THREADS_FIELD).and_then(|count| count.parse::<u32>().ok()) {
        Some(threads @ 2..) => Err(io::Error::other(format!("the process has {threads} threads already"))),
        Some(_) => Ok(()),
        None => Err(io::Error::other("/proc/self/stat does not give the number of threads")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_variable_is_set_beside_another_thread() {
        let set = std::thread::spawn(|| set_environment_variable("PYPTO_NEVER_SET", "1".as_ref()));
        assert!(set.join().unwrap().unwrap_err().to_string().contains("threads already"));
        assert_eq!(std::env::var_os("PYPTO_NEVER_SET"), None);
    }
}
