//! The names by which requests refer to the base model.

use crate::error::{RequestError, brief};

/// The names by which requests may call the base model.
#[derive(Clone, Debug)]
pub struct ModelNames {
    /// The name that `/v1/models` lists.
    pub listed: String,
    /// The value of `--model` as it was written, which vLLM's clients use.
    pub(super) alias: Option<String>,
}

impl ModelNames {
    pub fn only(name: String) -> Self {
        Self { listed: name, alias: None }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.listed == name || self.alias.as_deref() == Some(name)
    }

    /// Returns the error for a request that names the model `asked`, which does not exist.
    pub fn unknown(&self, asked: &str) -> RequestError {
        RequestError::UnknownModel { asked: brief(asked), served: self.listed.clone() }
    }
}
