//! A model on the Hugging Face Hub.

use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq)]
pub struct HubModel {
    pub owner: String,
    pub name: String,
    /// A branch, a tag or a commit of the repository.
    pub revision: String,
    /// The folder that takes the place of the standard Hugging Face cache.
    pub download_dir: Option<PathBuf>,
}

impl HubModel {
    pub fn id(&self) -> String {
        format!("{}/{}", self.owner, self.name)
    }
}

/// Returns whether a name can be joined to a folder without leaving it.
pub fn stays_inside(name: &str) -> bool {
    name.split('/').all(|part| !["", ".", ".."].contains(&part))
}
