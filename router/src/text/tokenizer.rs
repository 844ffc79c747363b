//! A checkpoint's tokenizer.json. Decoding goes token by token to bytes, so it costs the same at any
//! length, and a character that spans tokens is put together by [`super::Utf8Stream`].

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, anyhow};
use pypto_common::files::read_text;
use pypto_grammar::MARKERS;
use tokenizers::{AddedToken, Decoder};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    added: HashMap<u32, AddedToken>,
    /// Whether the vocabulary writes each byte as one printable character.
    byte_level: bool,
}

pub enum Encoded {
    /// `offsets` are the characters at which the tokens start.
    Tokens { ids: Vec<u32>, offsets: Vec<usize> },
    /// Given up on, because its beginning alone is over the limit.
    FarTooLong,
}

impl Tokenizer {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path)?)
            .map_err(|error| anyhow!("{} is not a usable tokenizer: {error}", path.display()))
    }

    fn parse(json: &str) -> tokenizers::Result<Self> {
        let mut inner: tokenizers::Tokenizer = json.parse()?;
        // Files saved after training often still have these on.
        inner.with_truncation(None)?.with_padding(None);
        let added = inner.get_added_tokens_decoder().into_iter().collect();
        let byte_level = decode(&inner, &["Ċ"]) == "\n";
        Ok(Self { inner, added, byte_level })
    }

    /// The work spent on a text of more than `limit` tokens is bounded by `limit`, not by the text.
    pub fn encode(&self, text: &str, add_special_tokens: bool, limit: usize) -> Result<Encoded, String> {
        // A cut may split a word into a few more tokens than the whole word has.
        const SLACK: usize = 256;
        let mut probe = 8 * (limit + SLACK);
        while probe < text.len() {
            let start = &text[..text.floor_char_boundary(probe)];
            if self.inner.encode_fast(start, false).map_err(|error| error.to_string())?.len() > limit + SLACK
            {
                return Ok(Encoded::FarTooLong);
            }
            probe *= 2;
        }
        let encoding =
            self.inner.encode_char_offsets(text, add_special_tokens).map_err(|error| error.to_string())?;
        // A token starts no later than the last one ended, even if its offsets leave out a leading space.
        let mut reached = 0;
        let offsets = encoding.get_offsets().iter().map(|&(start, end)| {
            let offset = if start < end { start.min(reached) } else { reached };
            reached = reached.max(end);
            offset
        });
        Ok(Encoded::Tokens { offsets: offsets.collect(), ids: encoding.get_ids().to_vec() })
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.added.get(&id).is_some_and(|token| token.special)
    }

    /// Whether it is markup that the chat parser must see, special or not.
    pub fn is_marker(&self, id: u32) -> bool {
        self.added.get(&id).is_some_and(|token| MARKERS.contains(&token.content.as_str()))
    }

    /// A token as the vocabulary spells it.
    pub fn spelling(&self, id: u32) -> String {
        self.inner.id_to_token(id).unwrap_or_default()
    }

    /// The text of a whole sequence, with its special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String, String> {
        self.inner.decode(ids, false).map_err(|error| error.to_string())
    }

    /// What a token adds to a text. A model may have more ids than its tokenizer, and those add nothing.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        if let Some(token) = self.added.get(&id) {
            return token.content.clone().into_bytes();
        }
        let Some(token) = self.inner.id_to_token(id) else { return Vec::new() };
        if self.byte_level {
            return token
                .chars()
                .map(byte_level_byte)
                .collect::<Option<_>>()
                .unwrap_or_else(|| token.into_bytes());
        }
        if let Some(hex) = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'))
            && let Ok(byte) = u8::from_str_radix(hex, 16)
        {
            return vec![byte];
        }
        // Decoders treat the first token specially, so put another before it.
        let text = decode(&self.inner, &["a", &token]);
        text.strip_prefix('a').unwrap_or(&text).into()
    }
}

fn decode(tokenizer: &tokenizers::Tokenizer, tokens: &[&str]) -> String {
    let owned = tokens.iter().map(|&token| token.into()).collect();
    tokenizer.get_decoder().and_then(|decoder| decoder.decode(owned).ok()).unwrap_or_else(|| tokens.join(" "))
}

/// Printable Latin-1 bytes stand for themselves. The others, in order, are written from U+0100 on.
fn byte_level_byte(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code => (0..=0x20).chain(0x7f..=0xa0).chain([0xad]).nth(code.checked_sub(0x100)? as usize),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn tiny() -> Tokenizer {
        Tokenizer::read(
            &Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/qwen3-tiny/tokenizer.json"),
        )
        .unwrap()
    }

    fn ids(tokenizer: &Tokenizer, text: &str, limit: usize) -> Option<Vec<u32>> {
        match tokenizer.encode(text, true, limit).unwrap() {
            Encoded::Tokens { ids, .. } => Some(ids),
            Encoded::FarTooLong => None,
        }
    }

    #[test]
    fn byte_level_tokens_give_back_the_bytes_of_the_text() {
        let tokenizer = tiny();
        let text: String = ('\0'..='\u{ff}').chain("中😀<think><|im_end|>".chars()).collect();
        let bytes: Vec<_> =
            ids(&tokenizer, &text, 1000).unwrap().into_iter().flat_map(|id| tokenizer.bytes(id)).collect();
        assert_eq!(bytes, text.as_bytes());
        assert!(tokenizer.bytes(1023).is_empty());
    }

    #[test]
    fn sentencepiece_tokens_keep_their_spaces_and_raw_bytes() {
        let decoders = json!([
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]);
        let model = json!({"type": "BPE", "vocab": {"▁Hi": 0, "<0xE4>": 1, "é": 2}, "merges": []});
        let json = json!({"model": model, "decoder": {"type": "Sequence", "decoders": decoders}});
        let tokenizer = Tokenizer::parse(&json.to_string()).unwrap();
        assert_eq!([0, 1, 2].map(|id| tokenizer.bytes(id)), [b" Hi", &[0xe4][..], "é".as_bytes()]);
    }

    #[test]
    fn a_huge_text_is_given_up_but_a_dense_one_is_not() {
        let tokenizer = tiny();
        assert!(ids(&tokenizer, &"中 a".repeat(2_000_000), 100).is_none());
        assert_eq!(ids(&tokenizer, &"<|object_ref_start|>".repeat(1000), 1000).unwrap().len(), 1000);
    }
}
