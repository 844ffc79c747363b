//! The input of a batch, which is read once into a scratch file. So the input may be a pipe, and cannot change during
//! the run.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;
use pypto_common::files::check_not_lfs_pointer;
use pypto_common::{OrRefuse, refuse};

use super::line::{BatchFormat, Line, MAX_LINE_BYTES};

pub struct BatchInput {
    path: PathBuf,
    /// A scratch file with the same lines as the input, trimmed and in UTF-8.
    copy: File,
    /// The number of lines that are not blank.
    pub count: u64,
    /// The hash of the lines, which ignores blank lines and how the file was saved.
    pub digest: blake3::Hash,
    pub format: BatchFormat,
}

impl BatchInput {
    pub fn read(path: &Path, scratch_folder: &Path) -> Result<Self> {
        let cannot_read = || format!("cannot read {}", path.display());
        let cannot_copy = || format!("cannot copy the input to {}", scratch_folder.display());
        let file = File::open(path).with_context(cannot_read).or_refuse()?;
        let mut text = BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).build(file));
        let mut copy = BufWriter::new(tempfile::tempfile_in(scratch_folder).with_context(cannot_copy)?);
        let mut hasher = blake3::Hasher::new();
        let mut count = 0;
        let mut plain = 0u64;
        let mut openai = 0u64;
        for number in 1.. {
            let Some(bytes) = read_line(&mut text).with_context(cannot_read).or_refuse()? else { break };
            let line = Line { index: count, number, bytes: trim(bytes) };
            copy.write_all(&line.bytes).and_then(|()| copy.write_all(b"\n")).with_context(cannot_copy)?;
            if line.bytes.is_empty() {
                continue;
            }
            if number == 1 {
                check_not_lfs_pointer(path, &line.bytes).or_refuse()?;
            }
            hasher.update(&line.bytes).update(b"\n");
            count += 1;
            match line.format() {
                Some(BatchFormat::Plain) => plain += 1,
                Some(BatchFormat::OpenAi) => openai += 1,
                None => {}
            }
        }
        if count == 0 {
            refuse!("{} has no prompts", path.display());
        }
        let copy = copy.into_inner().map_err(io::Error::from).with_context(cannot_copy)?;
        // The first line could be the bad one, so most lines decide.
        let format = if openai > 0 && openai >= plain { BatchFormat::OpenAi } else { BatchFormat::Plain };
        Ok(Self { path: path.into(), copy, count, digest: hasher.finalize(), format })
    }

    /// Returns the lines that are not blank. A new pass ends the one before it, since they share a file position.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<Line>> + use<>> {
        let mut copy = self.copy.try_clone()?;
        copy.rewind()?;
        let numbered = (1..).zip(BufReader::new(copy).split(b'\n'));
        let filled = numbered.filter(|(_, bytes)| !bytes.as_ref().is_ok_and(Vec::is_empty));
        Ok((0..).zip(filled).map(|(index, (number, bytes))| {
            Ok(Line { index, number, bytes: bytes.context("cannot read the copy of the input")? })
        }))
    }

    /// Returns the name of a line in error messages.
    pub fn name(&self, number: u64) -> String {
        format!("{}, line {number}", self.path.display())
    }
}

/// Reads to the next LF, CRLF or CR, and keeps no more than shows that a line is over the limit.
fn read_line(text: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    loop {
        let buffer = text.fill_buf()?;
        if buffer.is_empty() {
            return Ok((!line.is_empty()).then_some(line));
        }
        let length = buffer.iter().position(|byte| b"\r\n".contains(byte)).unwrap_or(buffer.len());
        line.extend_from_slice(&buffer[..length.min(MAX_LINE_BYTES + 1 - line.len())]);
        let end = buffer.get(length).copied();
        text.consume(length + usize::from(end.is_some()));
        if end == Some(b'\r') && text.fill_buf()?.starts_with(b"\n") {
            text.consume(1);
        }
        if end.is_some() {
            return Ok(Some(line));
        }
    }
}

/// Trims blanks and a byte-order mark, which files that were joined together have at the start of each part.
fn trim(line: Vec<u8>) -> Vec<u8> {
    match str::from_utf8(&line) {
        Ok(text) if line.len() <= MAX_LINE_BYTES => text.trim_start_matches('\u{feff}').trim().into(),
        _ => line,
    }
}
