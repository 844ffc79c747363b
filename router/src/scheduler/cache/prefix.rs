//! The prefix cache's keys, which vLLM calls block hashes.
//!
//! A prefix can be reused at *boundaries*, where a page of every cache group ends. A boundary's
//! digest is a BLAKE3 hash of the one before it and the tokens between, so it stands for the whole prefix,
//! and a client cannot make two prefixes collide.

pub type Digest = [u8; 32];

/// What a page holds: the digest of the first boundary at or after its end, and its index.
pub type PageKey = (Digest, usize);

#[derive(Clone, Copy)]
pub struct Boundaries {
    /// The tokens from one boundary to the next.
    pub spacing: usize,
    /// How many tokens after a boundary have a say in what is cached before it.
    pub overhang: usize,
}

/// Returns the digest of everything besides tokens that decides what the cache holds, and who may reuse it.
pub fn root(salt: Option<&str>, adapter: Option<Digest>) -> Digest {
    let salt = salt.map_or([0; 32], |salt| blake3::derive_key("pypto-serving cache salt", salt.as_bytes()));
    match adapter {
        Some(adapter) => blake3::derive_key("pypto-serving adapter", &[salt, adapter].concat()),
        None => salt,
    }
}

/// A request's tokens so far, with their digests, which are worked out as they are needed.
pub struct TokenHistory {
    /// The prompt and the generated tokens, which are only ever appended to.
    pub tokens: Vec<u32>,
    boundaries: Boundaries,
    /// The digest of each boundary so far. The first is the [`root`].
    digests: Vec<Digest>,
}

impl TokenHistory {
    pub fn new(tokens: Vec<u32>, boundaries: Boundaries, root: Digest) -> Self {
        Self { tokens, boundaries, digests: vec![root] }
    }

    /// Returns the key of page `index` in a group whose pages have `page_tokens` tokens.
    pub fn key(&mut self, page_tokens: usize, index: usize) -> PageKey {
        let Boundaries { spacing, overhang } = self.boundaries;
        let boundary = ((index + 1) * page_tokens).div_ceil(spacing);
        for last in self.digests.len() - 1..boundary {
            let tokens = &self.tokens[last * spacing..][..spacing + overhang];
            let bytes: Vec<_> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
            self.digests.push(blake3::keyed_hash(&self.digests[last], &bytes).into());
        }
        (self.digests[boundary], index)
    }
}
