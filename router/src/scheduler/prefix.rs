//! Prefix keys. A page's key is a BLAKE3 hash of the key before it and its own tokens, so it stands
//! for the whole prefix, and a client cannot make two prefixes collide.

pub type Key = [u8; 32];

/// The keys of one request's full pages in one cache group, worked out as they are needed.
pub struct Chain {
    page_tokens: usize,
    /// Entry 0 stands for everything besides tokens that decides what the cache holds.
    keys: Vec<Key>,
}

impl Chain {
    pub fn new(page_tokens: usize, salt: Option<&str>) -> Self {
        let root =
            salt.map_or([0; 32], |salt| blake3::derive_key("pypto-serving cache salt", salt.as_bytes()));
        Self { page_tokens, keys: vec![root] }
    }

    /// The key of page `index` of `tokens`, which may only have grown since the last call.
    pub fn key(&mut self, tokens: &[u32], index: usize) -> Key {
        for page in self.keys.len() - 1..=index {
            let tokens = &tokens[page * self.page_tokens..][..self.page_tokens];
            let bytes: Vec<_> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
            self.keys.push(blake3::keyed_hash(&self.keys[page], &bytes).into());
        }
        self.keys[index + 1]
    }
}
