//! Compares a file with the hash that its ETag stands for.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

const READ_BYTES: usize = 1 << 20;

/// Returns whether an ETag is a hash. Some mirrors make up ETags that say nothing of the contents.
pub fn is_hash(etag: &str) -> bool {
    [40, 64].contains(&etag.len()) && etag.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Returns whether the file has the hash `etag`. Any file matches an ETag that is not a hash. `advance` is told the
/// bytes read so far, and their total.
pub fn matches(path: &Path, etag: &str, mut advance: impl FnMut(u64, u64)) -> io::Result<bool> {
    let file = File::open(path)?;
    if !is_hash(etag) {
        return Ok(true);
    }
    let size = file.metadata()?.len();
    let mut hashes = if etag.len() == 64 {
        vec![Context::new(&SHA256)]
    } else {
        // The hub names a small file as Git does, and some mirrors by the SHA-1 of its bytes alone.
        let plain = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        let mut git = plain.clone();
        git.update(format!("blob {size}\0").as_bytes());
        vec![git, plain]
    };
    let mut reader = BufReader::with_capacity(READ_BYTES, file);
    let mut done = 0;
    while let bytes @ [_, ..] = reader.fill_buf()? {
        for hash in hashes.iter_mut() {
            hash.update(bytes);
        }
        let count = bytes.len();
        reader.consume(count);
        done += count as u64;
        advance(done, size);
    }
    let hex =
        |hash: Context| hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    Ok(hashes.into_iter().any(|hash| hex(hash).eq_ignore_ascii_case(etag)))
}
