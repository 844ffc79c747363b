//! Decodes bytes as they come, holding back a character until all of it has arrived.

#[derive(Default)]
pub struct Utf8Stream {
    /// The first bytes of a character that is not complete yet.
    held: Vec<u8>,
}

impl Utf8Stream {
    /// Returns the text that `bytes` complete. Bytes that can never be part of a character become U+FFFD, as they would
    /// in the whole text.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend(bytes);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.held.len() - if unfinished { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.held[..ready]).into_owned();
        self.held.drain(..ready);
        text
    }

    /// Returns the replacement for a character that the end of the text cut off, if there is one.
    pub fn finish(&self) -> &'static str {
        if self.held.is_empty() { "" } else { "\u{fffd}" }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_split_gives_the_text_of_the_whole() {
        for bytes in ["a中😀é".as_bytes(), b"\xe4\xb8a\x80\xf0\x9f\x98", b"\xff\xed\xa0\x80\xc3"] {
            for size in 1..=bytes.len() {
                let mut stream = Utf8Stream::default();
                let text: String = bytes.chunks(size).map(|chunk| stream.push(chunk)).collect();
                assert_eq!(text + stream.finish(), String::from_utf8_lossy(bytes));
            }
        }
    }
}
